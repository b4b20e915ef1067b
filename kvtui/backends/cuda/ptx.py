"""Instructions that Triton does not offer, on tensors with one element for each thread of a program.

A *pair* is two float16 in an int32. CARD is the compute capability, or 0 for Triton's interpreter, which runs no
assembly: there, each function computes the same in plain Triton.
"""

import triton
import triton.language as tl


@triton.constexpr_function
def _load_text(instruction: str, words: int) -> str:
    """Its operands are the words, an address, and whether to load or to give zeros."""
    outputs = ", ".join(f"${word}" for word in range(words))
    zeros = "".join(f"mov.b32 ${word}, 0; " for word in range(words))
    loading = f"@p {instruction}.v{words}.b32 {{{outputs}}}, [${words}];"
    return f"{{.reg .pred p; setp.ne.b32 p, ${words + 1}, 0; {zeros}{loading}}}"


@triton.jit
def load(
    address: tl.tensor, inside: tl.tensor, WORDS: tl.constexpr, ONCE: tl.constexpr, CARD: tl.constexpr
) -> tl.tensor:
    """One, two or four words, or zeros. Weights are read ONCE, and bypass L1, which is left to the inputs."""
    if CARD and WORDS > 1:
        STREAMING: tl.constexpr = "ld.global.nc.L1::no_allocate.L2::128B"
        found = tl.inline_asm_elementwise(
            _load_text(STREAMING if ONCE else "ld.global", WORDS),
            "=&r,=&r,l,r" if WORDS == 2 else "=&r,=&r,=&r,=&r,l,r", [address.to(tl.int64), inside.to(tl.int32)],
            (tl.int32, tl.int32) if WORDS == 2 else (tl.int32,) * 4, False, 1,
        )  # fmt: skip
    out = ()
    for word in tl.static_range(WORDS):
        each = found[word] if CARD and WORDS > 1 else tl.load(address + word, mask=inside, other=0)
        out += (each,)  # type: ignore[assignment]
    return out


@triton.jit
def shared_memory(stand_in: tl.tensor, thread: tl.tensor, WORDS: tl.constexpr, CARD: tl.constexpr) -> tl.tensor:
    """Up to 48 KiB for this program. The interpreter runs one program at a time, and uses the tensor `stand_in`."""
    if CARD:
        stand_in = tl.inline_asm_elementwise(
            f"{{.shared .align 128 .b32 room[{WORDS}]; mov.u32 $0, room;}}", "=r,r", [thread], tl.int32, False, 1
        )
    return stand_in


@triton.jit
def advanced(room: tl.tensor, words: tl.tensor, CARD: tl.constexpr) -> tl.tensor:
    return room + (4 * words if CARD else words)


@triton.jit
def read(room: tl.tensor, at: tl.tensor, WORDS: tl.constexpr, CARD: tl.constexpr) -> tl.tensor:
    """One, two or four words of shared memory."""
    if CARD == 0:
        out = load(room + at, at >= 0, WORDS, False, CARD)
    elif WORDS == 1:
        out = (tl.inline_asm_elementwise("ld.shared.b32 $0, [$1];", "=r,r", [room + 4 * at], tl.int32, False, 1),)
    elif WORDS == 2:
        a, b = tl.inline_asm_elementwise(
            "ld.shared.v2.b32 {$0, $1}, [$2];", "=r,=r,r", [room + 4 * at], (tl.int32,) * 2, False, 1
        )
        out = a, b
    else:
        a, b, c, d = tl.inline_asm_elementwise(
            "ld.shared.v4.b32 {$0, $1, $2, $3}, [$4];", "=r,=r,=r,=r,r", [room + 4 * at], (tl.int32,) * 4, False, 1
        )
        out = a, b, c, d
    return out


@triton.jit
def read_half(room: tl.tensor, at: tl.tensor, half: tl.tensor, CARD: tl.constexpr) -> tl.tensor:
    """The 16 bits that lie so many halves after a word."""
    if CARD:
        out = tl.inline_asm_elementwise(
            "ld.shared.u16 $0, [$1];", "=r,r", [room + 2 * half + 4 * at], tl.int32, False, 1
        )
    else:
        out = tl.load((room + at).to(tl.pointer_type(tl.uint16)) + half).to(tl.int32)
    return out


@triton.jit
def write(room: tl.tensor, at: tl.tensor, words: tl.tensor, CARD: tl.constexpr) -> None:
    """Two words."""
    if CARD:
        tl.inline_asm_elementwise(
            "st.shared.v2.b32 [$1], {$2, $3};", "=r,r,r,r", [room + 4 * at, words[0], words[1]], tl.int32, False, 1
        )
    else:
        tl.store(room + at, words[0])
        tl.store(room + at + 1, words[1])


@triton.jit
def start_copy(
    room: tl.tensor, at: tl.tensor, source: tl.tensor, takes_part: tl.tensor, inside: tl.tensor, WORDS: tl.constexpr,
    CARD: tl.constexpr,
) -> None:  # fmt: skip
    """Copy one word or four into shared memory, or zeros if not `inside`. From Ampere on, the thread does not wait."""
    if CARD >= 80:
        HOW: tl.constexpr = (
            "cg.shared.global.L2::256B [$1], [$2], 16" if WORDS == 4 else "ca.shared.global.L2::256B [$1], [$2], 4"
        )
        tl.inline_asm_elementwise(
            "{.reg .pred p, q; setp.ne.b32 p, $3, 0; setp.eq.b32 q, $4, 0; @p cp.async." + HOW + ", q;}", "=r,r,l,r,r",
            [room + 4 * at, source.to(tl.int64), takes_part.to(tl.int32), inside.to(tl.int32)], tl.int32, False, 1,
        )  # fmt: skip
    else:
        words = load(source, takes_part & inside, WORDS, True, CARD)
        for word in tl.static_range(WORDS):
            if CARD:
                tl.inline_asm_elementwise(
                    "{.reg .pred p; setp.ne.b32 p, $3, 0; @p st.shared.b32 [$1], $2;}", "=r,r,r,r",
                    [room + 4 * (at + word), words[word], takes_part.to(tl.int32)], tl.int32, False, 1,
                )  # fmt: skip
            else:
                tl.store(room + at + word, words[word], mask=takes_part)


@triton.jit
def _do(INSTRUCTION: tl.constexpr) -> None:
    tl.inline_asm_elementwise(INSTRUCTION, "=r", [], tl.int32, False, 1)


@triton.jit
def close_copies(CARD: tl.constexpr) -> None:
    """The copies that were started since the last call become a group."""
    if CARD >= 80:
        _do("cp.async.commit_group;")


@triton.jit
def await_copies(LEFT: tl.constexpr, CARD: tl.constexpr) -> None:
    """Wait for all but the last groups. Other threads see them after `await_warp`."""
    if CARD >= 80:
        tl.inline_asm_elementwise(f"cp.async.wait_group {LEFT};", "=r", [], tl.int32, False, 1)


@triton.jit
def await_warp(CARD: tl.constexpr) -> None:
    if CARD:
        _do("bar.warp.sync -1;")


@triton.jit
def permute(low: tl.tensor, high: tl.tensor, choices: tl.tensor, CARD: tl.constexpr) -> tl.tensor:
    """Four of the eight bytes of two words, as the lowest four nibbles of `choices` number them."""
    if CARD:
        out = tl.inline_asm_elementwise("prmt.b32 $0, $1, $2, $3;", "=r,r,r,r", [low, high, choices], tl.int32, True, 1)
    else:
        zero, byte = (low if isinstance(low, tl.tensor) else choices) & 0, tl.arange(0, 4)[:, None]
        choice = (zero | choices)[None, :] >> (byte << 2)
        words = tl.where((choice & 4) == 0, (zero | low)[None, :], (zero | high)[None, :])
        out = tl.sum((words >> ((choice & 3) << 3) & 255) << (byte << 3), 0)
    return out


@triton.jit
def mask_onto(word: tl.tensor, mask: tl.tensor, other: tl.tensor, CARD: tl.constexpr) -> tl.tensor:
    """(word & mask) ^ other. Left to itself, the compiler takes two instructions if both are constants."""
    if CARD:
        out = tl.inline_asm_elementwise(
            "lop3.b32 $0, $1, $2, $3, 0x6A;", "=r,r,r,r", [word, mask, other], tl.int32, True, 1
        )
    else:
        out = word & mask ^ other
    return out


@triton.constexpr_function
def twice(value: float) -> int:
    """The pair that holds this number twice. It must be a normal float16."""
    top, bottom = abs(value).as_integer_ratio()
    bits = (top.bit_length() - bottom.bit_length() + 14 << 10) + (top << 11 >> top.bit_length())
    return (bits | 0x8000) * 0x10001 - 2**32 if value < 0 else bits * 0x10001


@triton.jit
def pair(low: tl.tensor, high: tl.tensor, CARD: tl.constexpr) -> tl.tensor:
    """Of two float32, rounded to the nearest."""
    if CARD >= 80:
        out = tl.inline_asm_elementwise("cvt.rn.f16x2.f32 $0, $2, $1;", "=r,f,f", [low, high], tl.int32, True, 1)
    else:
        bits = low.to(tl.float16).to(tl.uint16, bitcast=True), high.to(tl.float16).to(tl.uint16, bitcast=True)
        out = bits[0].to(tl.int32) | bits[1].to(tl.int32) << 16
    return out


@triton.jit
def unpair(word: tl.tensor) -> tl.tensor:
    low, high = word.to(tl.int16), (word >> 16).to(tl.int16)
    return low.to(tl.float16, bitcast=True).to(tl.float32), high.to(tl.float16, bitcast=True).to(tl.float32)


@triton.jit
def multiply_add(a: tl.tensor, b: tl.tensor, c: tl.tensor, HALF: tl.constexpr, CARD: tl.constexpr) -> tl.tensor:
    """a * b + c, of pairs. If HALF is 0 or 1, that half of b and of c serves both halves of a."""
    if CARD and HALF is None:
        out = tl.inline_asm_elementwise("fma.rn.f16x2 $0, $1, $2, $3;", "=r,r,r,r", [a, b, c], tl.int32, True, 1)
    elif CARD:
        out = tl.inline_asm_elementwise(
            f"{{.reg .b16 h<2>; .reg .b32 b, c; mov.b32 {{h0, h1}}, $2; mov.b32 b, {{h{HALF}, h{HALF}}}; "
            f"mov.b32 {{h0, h1}}, $3; mov.b32 c, {{h{HALF}, h{HALF}}}; fma.rn.f16x2 $0, $1, b, c;}}",
            "=r,r,r,r", [a, b, c], tl.int32, True, 1,
        )  # fmt: skip
    else:
        halves = tl.arange(0, 2)[None, :] << 4
        chosen = halves if HALF is None else HALF * 16
        x = (a[:, None] >> halves).to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32)
        y = ((a & 0 | b)[:, None] >> chosen).to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32)
        z = ((a & 0 | c)[:, None] >> chosen).to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32)
        low, high = tl.split((x * y + z).to(tl.float16).to(tl.uint16, bitcast=True).to(tl.int32) << halves)
        out = low | high
    return out


@triton.jit
def _fragment(first: tl.tensor, second: tl.tensor) -> tl.tensor:
    """The pairs of each four threads in a row, as float32 [warps, 8, 16]."""
    both = tl.join(first, second)
    halves = tl.join(both.to(tl.int16), (both >> 16).to(tl.int16)).to(tl.float16, bitcast=True)
    return tl.reshape(halves.to(tl.float32), (first.shape[0] // 32, 8, 16))


@triton.jit
def mma(upper: tl.tensor, lower: tl.tensor, right: tl.tensor, sums: tl.tensor, CARD: tl.constexpr) -> tl.tensor:
    """Add a [16, 16] matrix times a [16, 8] one to `sums`, in each warp.

    Thread 4g + t gives two pairs each of the g-th upper row, the g-th lower row and the g-th right column. Its four
    sums are those two rows' products with columns 2t and 2t + 1.
    """
    if CARD:
        SHAPE: tl.constexpr = "mma.sync.aligned.m16n8k" + ("16" if CARD >= 80 else "8") + ".row.col.f32.f16.f16.f32 "
        WHOLE: tl.constexpr = SHAPE + "{$0, $1, $2, $3}, {$4, $5, $6, $7}, {$8, $9}, {$10, $11, $12, $13};"
        HALVES: tl.constexpr = (
            SHAPE + "{$0, $1, $2, $3}, {$4, $5}, {$8}, {$10, $11, $12, $13}; "
            + SHAPE + "{$0, $1, $2, $3}, {$6, $7}, {$9}, {$0, $1, $2, $3};"
        )  # fmt: skip
        found = tl.inline_asm_elementwise(
            WHOLE if CARD >= 80 else HALVES, "=&f,=&f,=&f,=&f,r,r,r,r,r,r,f,f,f,f",
            [upper[0], lower[0], upper[1], lower[1], right[0], right[1], sums[0], sums[1], sums[2], sums[3]],
            (tl.float32,) * 4, False, 1,
        )  # fmt: skip
        out = found[0], found[1], found[2], found[3]
    else:
        rows = tl.join(_fragment(upper[0], upper[1]), _fragment(lower[0], lower[1]))
        products = tl.sum(rows[:, :, None, :, :] * _fragment(right[0], right[1])[:, None, :, :, None], 3)
        of_upper, of_lower = tl.split(tl.reshape(products, (sums[0].shape[0], 2, 2)))
        a, b = tl.split(of_upper)
        c, d = tl.split(of_lower)
        out = sums[0] + a, sums[1] + b, sums[2] + c, sums[3] + d
    return out
