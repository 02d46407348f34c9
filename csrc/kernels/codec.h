// Lossless packing of 16-bit floats. Any bit pattern survives; only the size depends on the data.
//
// Each value is rotated left by one bit, which puts the exponent at the top. Its low byte is
// stored as it is. Its high byte, the symbol, becomes a code of 1 to 6 bits: the distance from a
// base, or all ones for an escape, which is stored whole. A packed page of n vectors is
//
//   8n low bytes | code_bits * n bytes of codes | escapes, in order of lane and then of vector
//
// The code is written for a Team: kLanes threads on a device, and a plain loop on the host.
//   each(n, f)      calls f(0) ... f(n - 1), then waits. f(i) runs on lane i % kLanes, in order.
//   sum(n, f)       the same, and gives every lane the sum of the Vectors that f returns.
//   add, lower      atomic sum and minimum.
//   load_once(p)    *p, with a hint that it need not be cached.
#pragma once

#include "kernels/backup.h"

namespace hwsafe::kernels {

inline constexpr int kSymbols = 256;
inline constexpr uint32_t kMaxCodeBits = 6;
// Packed pages are padded to whole bus transactions.
inline constexpr uint32_t kStoredAlignment = 128;

struct Code {
  uint32_t bits;
  uint32_t base;

  HWSAFE_INLINE uint32_t escape() const { return (1u << bits) - 1; }
  HWSAFE_INLINE uint32_t of(uint32_t symbol) const {
    return lesser((symbol - base) % kSymbols, escape());
  }
};

// The low bytes and the symbols of eight values.
struct Planes {
  uint64_t lows, symbols;
};

inline constexpr uint64_t kLowBits = 0x0001000100010001;
inline constexpr uint64_t kLowBytes = 0x00FF00FF00FF00FF;

HWSAFE_INLINE Planes split(Vector values) {
  const auto rotate = [](uint64_t word) {
    return (word << 1 & ~kLowBits) | (word >> 15 & kLowBits);
  };
  const uint64_t a = rotate(values.low), b = rotate(values.high);
  return {(a & kLowBytes) | (b & kLowBytes) << 8, (a >> 8 & kLowBytes) | (b & ~kLowBytes)};
}

HWSAFE_INLINE Vector join(Planes planes) {
  const auto rotate = [](uint64_t word) {
    return (word & ~kLowBits) >> 1 | (word & kLowBits) << 15;
  };
  return {rotate((planes.lows & kLowBytes) | (planes.symbols & kLowBytes) << 8),
          rotate((planes.lows >> 8 & kLowBytes) | (planes.symbols & ~kLowBytes))};
}

HWSAFE_INLINE uint32_t byte_of(uint64_t word, int index) { return word >> (8 * index) & 0xFF; }

HWSAFE_INLINE uint32_t count_escapes(Vector values, Code code) {
  const uint64_t symbols = split(values).symbols;
  uint32_t escapes = 0;
  HWSAFE_UNROLL
  for (int value = 0; value < 8; ++value)
    escapes += code.of(byte_of(symbols, value)) == code.escape();
  return escapes;
}

struct ChoiceScratch {
  uint32_t histogram[kSymbols];
  uint32_t best;
};

// Picks the cheapest code for a sample of one vector a lane. Zero bits means that none pays.
template <class Team>
HWSAFE_INLINE Code choose_code(Team& team, ChoiceScratch& scratch, const Vector* data,
                               int vectors) {
  constexpr uint32_t kSampled = kLanes * 8;
  // A choice is its cost in bits, then the code's width, then its base: the least is the best.
  constexpr uint32_t kRaw = (kSampled * 15 / 2) << 16;
  team.each(kSymbols, [&](int symbol) {
    scratch.histogram[symbol] = 0;
    if (symbol == 0) scratch.best = kRaw;
  });
  team.each(kLanes, [&](int lane) {
    const uint64_t symbols = split(data[lane * (vectors / kLanes)]).symbols;
    for (int value = 0; value < 8; ++value) team.add(scratch.histogram[byte_of(symbols, value)], 1);
  });
  team.each(kSymbols, [&](int base) {
    if (scratch.histogram[base] == 0) return;
    uint32_t best = kRaw, covered = 0, width = 0;
    for (uint32_t bits = 1; bits <= kMaxCodeBits; ++bits) {
      for (; width + 1 < 1u << bits; ++width)
        covered += scratch.histogram[(base + width) % kSymbols];
      best = lesser(best, (kSampled * bits + (kSampled - covered) * 8) << 16 | bits << 8 | base);
    }
    if (best < kRaw) team.lower(scratch.best, best);
  });
  return {scratch.best >> 8 & 0xFF, scratch.best & 0xFF};
}

template <class Team>
HWSAFE_INLINE uint32_t packed_bytes(Team& team, const Vector* data, int vectors, Code code) {
  const Vector escapes =
      team.sum(vectors, [&](int index) { return Vector{count_escapes(data[index], code), 0}; });
  return ceil_div(vectors * (8 + code.bits) + uint32_t(escapes.low), kStoredAlignment) *
         kStoredAlignment;
}

// Codes and escapes are assembled here, so that they cross the bus in whole vectors.
struct CodecScratch {
  static constexpr uint32_t kSideBytes = kPageBytes / 2;

  Vector side_vectors[kSideBytes / sizeof(Vector)];
  uint32_t cursor[kLanes];

  // Bounded, so that a damaged backup or a racing write cannot lead outside the scratch.
  HWSAFE_INLINE uint8_t& side(uint32_t index) {
    return reinterpret_cast<uint8_t*>(side_vectors)[index % kSideBytes];
  }

  // Points each lane's cursor at its first escape.
  template <class Team, class Count>
  HWSAFE_INLINE void place_cursors(Team& team, int vectors, Code code, Count escapes_in) {
    team.each(kLanes, [&](int lane) { cursor[lane] = 0; });
    team.each(vectors, [&](int index) { cursor[index % kLanes] += escapes_in(index); });
    team.each(1, [&](int) {
      uint32_t next = vectors * code.bits;
      for (int lane = 0; lane < kLanes; ++lane) {
        const uint32_t count = cursor[lane];
        cursor[lane] = next;
        next += count;
      }
    });
  }
};

template <class Team>
HWSAFE_INLINE void pack(Team& team, CodecScratch& scratch, const Vector* data, int vectors,
                        Code code, Vector* packed, int packed_vectors) {
  scratch.place_cursors(team, vectors, code,
                        [&](int index) { return count_escapes(data[index], code); });
  team.each(vectors, [&](int index) {
    const Planes planes = split(data[index]);
    reinterpret_cast<uint64_t*>(packed)[index] = planes.lows;
    uint64_t codes = 0;
    HWSAFE_UNROLL
    for (int value = 0; value < 8; ++value) {
      const uint32_t symbol = byte_of(planes.symbols, value);
      if (code.of(symbol) == code.escape()) scratch.side(scratch.cursor[index % kLanes]++) = symbol;
      codes |= uint64_t{code.of(symbol)} << (value * code.bits);
    }
    for (uint32_t byte = 0; byte < code.bits; ++byte) {
      scratch.side(index * code.bits + byte) = byte_of(codes, byte);
    }
  });
  team.each(packed_vectors - vectors / 2,
            [&](int index) { packed[vectors / 2 + index] = scratch.side_vectors[index]; });
}

template <class Team>
HWSAFE_INLINE void unpack(Team& team, CodecScratch& scratch, const Vector* packed,
                          int packed_vectors, Code code, Vector* data, int vectors) {
  team.each(packed_vectors - vectors / 2,
            [&](int index) { scratch.side_vectors[index] = packed[vectors / 2 + index]; });
  const auto for_each_code = [&](int index, auto visit) {
    uint64_t codes = 0;
    for (uint32_t byte = 0; byte < code.bits; ++byte) {
      codes |= uint64_t{scratch.side(index * code.bits + byte)} << (8 * byte);
    }
    HWSAFE_UNROLL
    for (int value = 0; value < 8; ++value)
      visit(value, codes >> (value * code.bits) & code.escape());
  };
  scratch.place_cursors(team, vectors, code, [&](int index) {
    uint32_t escapes = 0;
    for_each_code(index, [&](int, uint32_t found) { escapes += found == code.escape(); });
    return escapes;
  });
  team.each(vectors, [&](int index) {
    Planes planes{reinterpret_cast<const uint64_t*>(packed)[index], 0};
    for_each_code(index, [&](int value, uint32_t found) {
      const uint8_t symbol = found == code.escape() ? scratch.side(scratch.cursor[index % kLanes]++)
                                                    : uint8_t(code.base + found);
      planes.symbols |= uint64_t{symbol} << (8 * value);
    });
    data[index] = join(planes);
  });
}

}  // namespace hwsafe::kernels
