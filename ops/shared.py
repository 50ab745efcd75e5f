"""Shared memory, its barriers and its copies, for a kernel whose warps run apart from each other on Hopper.

Gluon's own forms make all warps meet. These are PTX on int32 addresses, and a scalar may differ between warps.
"""

import triton
import triton.language as tl


@triton.jit
def _run(PTX: tl.constexpr, KINDS: tl.constexpr, operands: tl.tuple) -> None:
    """Operands count from $1."""
    tl.inline_asm_elementwise(PTX, "=r" + KINDS, operands, tl.int32, is_pure=False, pack=1)


@triton.jit
def base() -> tl.tensor:
    """The address of the kernel's allocation, if it has only one."""
    return tl.inline_asm_elementwise("mov.u32 $0, global_smem;", "=r", [], tl.int32, is_pure=True, pack=1)


@triton.jit
def set_registers(CHANGE: tl.constexpr, COUNT: tl.constexpr) -> None:
    """Four neighbouring warps give registers up ("dec"), or wait to take them ("inc")."""
    _run(tl.constexpr(f"setmaxnreg.{CHANGE}.sync.aligned.u32 {COUNT};"), "", ())


@triton.jit
def meet() -> None:
    """All warps wait for each other, and then see each other's stores."""
    _run("bar.sync 0;", "", ())


@triton.jit
def publish_barriers() -> None:
    """To all warps and to the copy engine, once they are initialised."""
    _run("fence.proxy.async.shared::cta; bar.sync 0;", "", ())


@triton.jit
def wait(barrier: tl.tensor, phase: tl.tensor) -> None:
    """For the phase of this parity to end. A new barrier counts as having ended phase 1."""
    _run(
        "{ .reg .pred p; again: mbarrier.try_wait.parity.shared::cta.b64 p, [$1], $2; @!p bra again; }",
        ",r,r",
        (barrier, phase),
    )


@triton.jit
def arrive(barrier: tl.tensor) -> None:
    """Once for the warp, after all its threads' loads and stores."""
    _run(
        "{ .reg .pred p; bar.warp.sync -1; elect.sync _|p, -1; @p mbarrier.arrive.shared::cta.b64 _, [$1]; }",
        ",r",
        (barrier,),
    )


@triton.jit
def copy_in_bulk(target: tl.tensor, Source: tl.tensor, BYTES: tl.constexpr, barrier: tl.tensor) -> None:
    """A warp's copy of what is read once. It counts as one arrival when it has landed."""
    PTX: tl.constexpr = f"""{{ .reg .pred p; .reg .b64 once; createpolicy.fractional.L2::evict_first.b64 once;
        elect.sync _|p, -1; @p mbarrier.arrive.expect_tx.shared::cta.b64 _, [$3], {BYTES};
        @p cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint
        [$1], [$2], {BYTES}, [$3], once; }}"""
    _run(PTX, ",r,l,r", (target, Source.to(tl.int64), barrier))


@triton.jit
def copy_16_bytes(target: tl.tensor, Source: tl.tensor, wanted: tl.tensor) -> None:
    """A thread's copy. The rest of its cache line comes into L2."""
    _run(
        "{ .reg .pred p; setp.ne.u32 p, $3, 0; @p cp.async.cg.shared.global.L2::128B [$1], [$2], 16; }",
        ",r,l,r",
        (target, Source.to(tl.int64), wanted.to(tl.int32)),
    )


@triton.jit
def wait_for_copies() -> None:
    """For this thread's `copy_16_bytes`."""
    _run("cp.async.wait_all;", "", ())


@triton.jit
def arrive_after_copies(barrier: tl.tensor) -> None:
    """Once for each thread, when its `copy_16_bytes` have landed."""
    _run("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [$1];", ",r", (barrier,))


@triton.jit
def load(at: tl.tensor, BYTES: tl.constexpr) -> tl.tensor:
    """An unsigned number."""
    return tl.inline_asm_elementwise(f"ld.shared.u{8 * BYTES} $0, [$1];", "=r,r", [at], tl.int32, is_pure=False, pack=1)


@triton.jit
def store(at: tl.tensor, value: tl.tensor, wanted: tl.tensor, BYTES: tl.constexpr) -> None:
    PTX: tl.constexpr = f"{{ .reg .pred p; setp.ne.u32 p, $3, 0; @p st.shared.u{8 * BYTES} [$1], $2; }}"
    _run(PTX, ",r,r,r", (at, tl.cast(value, tl.int32), wanted.to(tl.int32)))


@triton.jit
def load_16_bytes(at: tl.tensor) -> tl.tuple:
    return tl.inline_asm_elementwise(
        "ld.shared.v4.b32 {$0, $1, $2, $3}, [$4];",
        "=r,=r,=r,=r,r",
        [at],
        (tl.int32, tl.int32, tl.int32, tl.int32),
        False,
        1,
    )


@triton.jit
def store_16_bytes(at: tl.tensor, words: tl.tuple) -> None:
    _run("st.shared.v4.b32 [$1], {$2, $3, $4, $5};", ",r,r,r,r,r", (at, words[0], words[1], words[2], words[3]))
