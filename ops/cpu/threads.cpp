// Tasks on PyTorch's own OpenMP threads. With -fopenmp, clang would bring a second pool that spins against the first.

extern "C" {
void (*start_team)(void (*)(void*), void*, unsigned threads, unsigned flags);  // GOMP_parallel. build.py sets it.
}

namespace {

constexpr int64_t LEAST_SHARED_WORK = 1 << 17;  // Multiply-adds. Fewer take less time than starting the threads.

template <class T>
struct Scratch {
    T* const data;  // Null if there is no memory.

    explicit Scratch(int64_t count) : data((T*)std::aligned_alloc(LINE, (count * sizeof(T) / LINE + 1) * LINE)) {}
    Scratch(const Scratch&) = delete;
    ~Scratch() { std::free(data); }
};

struct Team {
    void (*body)(const void* closure, int64_t task, Floats* scratch);
    const void* closure;
    int64_t threads, tasks, vectors;
    Floats* scratch;
    int64_t joined = 0, next = 0;

    // A thread takes adjacent tasks, so that it reads the weights in order, and ever fewer, so that all end together.
    static void work(void* shared) {
        Team& team = *(Team*)shared;
        Floats* own = team.scratch + __atomic_fetch_add(&team.joined, 1, __ATOMIC_RELAXED) * team.vectors;
        while (true) {
            const int64_t left = team.tasks - __atomic_load_n(&team.next, __ATOMIC_RELAXED);
            const int64_t count = max(left / (2 * team.threads), 1);
            const int64_t first = __atomic_fetch_add(&team.next, count, __ATOMIC_RELAXED);
            if (first >= team.tasks) return;
            for (int64_t task = first; task < min(first + count, team.tasks); task++)
                team.body(team.closure, task, own);
        }
    }

    __attribute__((noinline)) bool run() {
        vectors = ceil_div(vectors, 4) * 4;  // No two threads write to one cache line.
        const Scratch<Floats> memory(threads * vectors);
        if (!(scratch = memory.data)) return false;
        threads > 1 ? start_team(work, this, threads, 0) : work(this);
        return true;
    }
};

// What every kernel's arguments begin with. A kernel returns false if memory ran out.
struct Kernel {
    int64_t threads;

    // Calls `body(task, scratch)` for each task. Each thread has `vectors` of scratch memory.
    template <class Body>
    bool parallel(int64_t tasks, int64_t work, int64_t vectors, const Body& body) const {
        auto call = [](const void* closure, int64_t task, Floats* scratch) { (*(const Body*)closure)(task, scratch); };
        const bool shared = tasks > 1 && work >= LEAST_SHARED_WORK;  // All or one: OpenMP ends the threads it leaves out.
        return Team{call, &body, shared ? threads : 1, tasks, vectors}.run();
    }
};

}  // namespace

#define EXPORT(name, Arguments) \
    extern "C" int name(const void* arguments) { return load<Arguments>(arguments).run(); }
