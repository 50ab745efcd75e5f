// Tasks on a pool of threads that tolerates busy cores.
//
// An OpenMP region ends only once every thread has come to it, so each would wait out another program's time slice.
// Here the caller starts at once, and waits only for tasks that a worker has begun.

extern "C" {
void (*start_team)(void (*)(void*), void*, unsigned threads, unsigned flags);  // GOMP_parallel, if build.py found it.
}

namespace {

constexpr int64_t LEAST_SHARED_WORK = 1 << 17;  // Multiply-adds. Fewer take less time than waking the workers.
constexpr int64_t WORKER_SPIN_NS = 300'000;     // Spans the Python between two kernels.
constexpr int64_t CALLER_SPIN_NS = 50'000;      // Spans a task of decoding, unless its worker has lost its core.
constexpr int SIGNALS = 256;                    // One a worker: glibc's wake-up can wait for an earlier sleeper to run.

template <class T>
struct Scratch {
    T* const data;  // Null if there is no memory.

    explicit Scratch(int64_t count) : data((T*)std::aligned_alloc(LINE, (count * sizeof(T) / LINE + 1) * LINE)) {}
    Scratch(const Scratch&) = delete;
    ~Scratch() { std::free(data); }
};

// A thread's adjacent tasks, so that it reads the weights in order.
struct alignas(LINE) Share {
    std::atomic<int64_t> next;
    int64_t end;
};

struct Job {
    void (*body)(const void* closure, int64_t task, Floats* scratch);
    const void* closure;
    int64_t threads, vectors;
    Floats* scratch;
    Share* shares;
    std::atomic<int64_t> seats{1};  // The caller has the first.

    // A thread does its own share, and then what is left of the others'. It holds one task at a time.
    void work(int64_t seat) const {
        for (int64_t turn = 0; turn < threads && seat < threads; turn++) {
            Share& share = shares[(seat + turn) % threads];
            for (int64_t task; (task = share.next++) < share.end;) body(closure, task, scratch + seat * vectors);
        }
    }
};

// Where threads wait for a condition on atomics. They spin for a while and then sleep, which frees the core.
struct alignas(LINE) Signal {
    pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
    pthread_cond_t changed = PTHREAD_COND_INITIALIZER;
    std::atomic<int> sleepers{0};

    static int64_t now_ns() {
        timespec time;
        clock_gettime(CLOCK_MONOTONIC, &time);
        return time.tv_sec * int64_t(1'000'000'000) + time.tv_nsec;
    }

    template <class Ready>
    void wait(int64_t spin_ns, Ready ready) {
        for (const int64_t end = now_ns() + spin_ns; now_ns() < end; relax())
            if (ready()) return;
        pthread_mutex_lock(&mutex);
        for (sleepers++; !ready();) pthread_cond_wait(&changed, &mutex);
        sleepers--;
        pthread_mutex_unlock(&mutex);
    }

    void notify() {
        if (!sleepers) return;
        pthread_mutex_lock(&mutex);  // A sleeper that has yet to wait still holds it.
        pthread_mutex_unlock(&mutex);
        pthread_cond_broadcast(&changed);
    }
};

struct Pool {
    pthread_mutex_t in_use = PTHREAD_MUTEX_INITIALIZER;  // Callers take turns.
    pthread_t caller = {};
    int64_t threads = 1;
    std::atomic<Job*> job{nullptr};
    std::atomic<intptr_t> crew{0}, jobs{0}, inside{0};  // `inside` counts the workers that may be reading `job`.
    std::atomic<intptr_t> started{0};                    // Workers of this crew.
    Signal left, posted[SIGNALS];
} pool;

void* serve(void* name) {
    const intptr_t crew = intptr_t(name) / SIGNALS;
    Signal& posted = pool.posted[intptr_t(name) % SIGNALS];
    for (intptr_t seen = 0; pool.crew == crew;) {
        posted.wait(WORKER_SPIN_NS, [&] { return pool.jobs != seen || pool.crew != crew; });
        seen = pool.jobs;
        pool.inside++;
        if (Job* job = pool.job) job->work(job->seats++);
        if (!--pool.inside) pool.left.notify();
    }
    return nullptr;
}

// If no thread can be had, the others do its share.
void start_worker() {
    pthread_t worker;
    const intptr_t name = pool.crew * SIGNALS + pool.started++ % SIGNALS;
    if (!pthread_create(&worker, nullptr, serve, (void*)name)) pthread_detach(worker);
}

// Each of OpenMP's threads starts a worker, which so inherits the cores that OMP_PROC_BIND gave that thread.
void replace_workers(int64_t threads) {
    pool.crew++, pool.started = 0, pool.threads = threads, pool.caller = pthread_self();
    for (Signal& posted : pool.posted) posted.notify();
    auto beside_caller = [](void*) { pthread_equal(pthread_self(), pool.caller) ? void() : start_worker(); };
    if (start_team) return start_team(beside_caller, nullptr, threads, 0);
    while (--threads) start_worker();
}

// A forked child has no workers, and OpenMP would hang in it.
const int forgets_workers = pthread_atfork(nullptr, nullptr, [] { new (&pool) Pool, start_team = nullptr; });

void share_out(Job& job) {
    pthread_mutex_lock(&pool.in_use);
    if (pool.threads != job.threads) replace_workers(job.threads);
    pool.job = &job, pool.jobs++;
    for (int64_t worker = 0; worker < min(job.threads - 1, SIGNALS); worker++) pool.posted[worker].notify();
    job.work(0);
    pool.job = nullptr;
    pool.left.wait(CALLER_SPIN_NS, [] { return !pool.inside; });
    pthread_mutex_unlock(&pool.in_use);
}

__attribute__((noinline)) bool run_tasks(Job job, int64_t tasks) {
    job.vectors = ceil_div(job.vectors, 4) * 4;  // No two threads write to one cache line.
    const Scratch<Floats> memory(job.threads * job.vectors);
    const Scratch<Share> shares(job.threads);
    if (!(job.scratch = memory.data) || !(job.shares = shares.data)) return false;
    for (int64_t seat = 0; seat < job.threads; seat++)
        new (job.shares + seat) Share{{tasks * seat / job.threads}, tasks * (seat + 1) / job.threads};
    job.threads > 1 ? share_out(job) : job.work(0);
    return true;
}

// What every kernel's arguments begin with. A kernel returns false if memory ran out.
struct Kernel {
    int64_t threads;

    // Calls `body(task, scratch)` for each task. Each thread has `vectors` of scratch memory.
    template <class Body>
    bool parallel(int64_t tasks, int64_t work, int64_t vectors, const Body& body) const {
        auto call = [](const void* closure, int64_t task, Floats* scratch) { (*(const Body*)closure)(task, scratch); };
        return run_tasks({call, &body, tasks > 1 && work >= LEAST_SHARED_WORK ? threads : 1, vectors}, tasks);
    }
};

}  // namespace

#define EXPORT(name, Arguments) \
    extern "C" int name(const void* arguments) { return load<Arguments>(arguments).run(); }
