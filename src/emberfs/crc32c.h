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
#include <nmmintrin.h>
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

/* `previous` is 0, or the checksum of the bytes that come before. */
CRC_TARGET static inline uint32_t crc32c(uint32_t previous, const uint8_t *data, size_t size) {
    uint64_t crc = (uint32_t)~previous;
    for (; size >= 8; data += 8, size -= 8) crc = CRC_WORD(crc, crc_load(data));
    for (; size; data++, size--) crc = CRC_BYTE(crc, *data);
    return ~(uint32_t)crc;
}

/* The instruction has a latency of three cycles, so three blocks at once take as long as one. */
CRC_TARGET static inline void crc32c_blocks(const uint8_t *data, size_t count, uint32_t *out) {
    for (; count >= 3; count -= 3, data += 3 * EMBER_BLOCK, out += 3) {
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
