/* CRC32C (Castagnoli), with the processor's instruction where there is one. */
#pragma once
#include <stddef.h>
#include <stdint.h>
#include <string.h>

#define EMBER_BLOCK 4096

#if __BYTE_ORDER__ != __ORDER_LITTLE_ENDIAN__
#error "emberfs's packed arrays are little-endian"
#endif

#if defined(__x86_64__)
#include <immintrin.h>
#define CRC_TARGET __attribute__((target("sse4.2")))
#define CRC_WORD(crc, word) _mm_crc32_u64(crc, word)
#define CRC_BYTE(crc, byte) _mm_crc32_u8(crc, byte)
#elif defined(__aarch64__)
#include <arm_acle.h>
#define CRC_TARGET __attribute__((target("+crc")))
#define CRC_WORD(crc, word) __crc32cd(crc, word)
#define CRC_BYTE(crc, byte) __crc32cb(crc, byte)
#else
#define CRC_TARGET
static inline uint64_t crc_bits(uint64_t state, int count) {
    while (count--) state = (state >> 1) ^ (0x82F63B78u & -(state & 1));
    return state;
}
#define CRC_WORD(crc, word) crc_bits((crc) ^ (word), 64)
#define CRC_BYTE(crc, byte) crc_bits((crc) ^ (byte), 8)
#endif

static inline uint64_t crc_load(const uint8_t *at) {
    uint64_t word;
    memcpy(&word, at, sizeof word);
    return word;
}

CRC_TARGET static inline uint32_t crc_by_words(uint32_t previous, const uint8_t *data, size_t size) {
    uint64_t crc = (uint32_t)~previous;
    for (; size >= 8; data += 8, size -= 8) crc = CRC_WORD(crc, crc_load(data));
    for (; size; data++, size--) crc = CRC_BYTE(crc, *data);
    return ~(uint32_t)crc;
}

#if defined(__x86_64__) && (__GNUC__ >= 9 || __clang_major__ >= 9)
#define CRC_CAN_FOLD (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("vpclmulqdq"))
#define CRC_FOLD_TARGET __attribute__((target("sse4.2,avx512f,vpclmulqdq")))

/* To move 16 bytes on by n bits and keep the remainder, multiply their halves by x^(n+31) and
   x^(n-33) modulo the polynomial. The 32 either way is the place of a 32-bit factor in its half,
   and the 1 makes up for multiplying in reflected bit order. */
#define CRC_FACTORS(first, second) _mm512_broadcast_i32x4(_mm_set_epi64x(second, first))

CRC_FOLD_TARGET static inline __m512i crc_fold(__m512i state, __m512i factors, __m512i onto) {
    return _mm512_ternarylogic_epi64(_mm512_clmulepi64_epi128(state, factors, 0x00),
                                     _mm512_clmulepi64_epi128(state, factors, 0x11), onto, 0x96);
}

/* Shortens 256 bytes or more to 64 with the same remainder, and leaves those to the instruction. */
CRC_FOLD_TARGET static uint32_t crc_by_folding(uint32_t previous, const uint8_t *data, size_t size) {
    const __m512i by256 = CRC_FACTORS(0xDCB17AA4, 0xB9E02B86);
    const __m512i by128 = CRC_FACTORS(0x6992CEA2, 0x0D3B6092);
    const __m512i by64 = CRC_FACTORS(0x740EEF02, 0x9E4ADDF8);
    __m512i a = _mm512_xor_si512(_mm512_loadu_si512(data), _mm512_maskz_set1_epi32(1, ~previous));
    __m512i b = _mm512_loadu_si512(data + 64), c = _mm512_loadu_si512(data + 128);
    __m512i d = _mm512_loadu_si512(data + 192);
    for (data += 256, size -= 256; size >= 256; data += 256, size -= 256) {
        a = crc_fold(a, by256, _mm512_loadu_si512(data));
        b = crc_fold(b, by256, _mm512_loadu_si512(data + 64));
        c = crc_fold(c, by256, _mm512_loadu_si512(data + 128));
        d = crc_fold(d, by256, _mm512_loadu_si512(data + 192));
    }
    uint8_t rest[64];
    _mm512_storeu_si512(rest, crc_fold(crc_fold(a, by128, c), by64, crc_fold(b, by128, d)));
    return crc_by_words(crc_by_words(0xFFFFFFFF, rest, sizeof rest), data, size);
}
#else
#define CRC_CAN_FOLD 0
#define crc_by_folding crc_by_words
#endif

/* `previous` is 0, or the checksum of the bytes that come before. */
static inline uint32_t crc32c(uint32_t previous, const uint8_t *data, size_t size) {
    if (size >= 256 && CRC_CAN_FOLD) return crc_by_folding(previous, data, size);
    return crc_by_words(previous, data, size);
}

/* The instruction has a latency of three cycles, so three blocks at once take as long as one. */
CRC_TARGET static inline void crc32c_blocks(const uint8_t *data, size_t count, uint32_t *out) {
    for (; count >= 3 && !CRC_CAN_FOLD; count -= 3, data += 3 * EMBER_BLOCK, out += 3) {
        uint64_t a = 0xFFFFFFFF, b = a, c = a;
        for (size_t at = 0; at < EMBER_BLOCK; at += 8) {
            a = CRC_WORD(a, crc_load(data + at));
            b = CRC_WORD(b, crc_load(data + at + EMBER_BLOCK));
            c = CRC_WORD(c, crc_load(data + at + 2 * EMBER_BLOCK));
        }
        out[0] = ~(uint32_t)a, out[1] = ~(uint32_t)b, out[2] = ~(uint32_t)c;
    }
    for (; count; count--, data += EMBER_BLOCK) *out++ = crc32c(0, data, EMBER_BLOCK);
}
