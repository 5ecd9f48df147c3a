/* VDPBF16PS in plain C, for machines without it: each lane adds the products of its two pairs, the upper one first. */

#define DOT_BFLOAT16(sums, a, b) \
    ((sums) + (floats)((a) & 0xffff0000) * (floats)((b) & 0xffff0000) + (floats)((a) << 16) * (floats)((b) << 16))
