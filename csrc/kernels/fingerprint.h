// A keyed 128-bit fingerprint of a page: the NH hash, twice, under Toeplitz-shifted keys.
//
// For any two different pages of one length, chosen without knowledge of the key, each half
// collides with probability at most 2^-32 and both with at most 2^-64 (Black, Halevi, Krawczyk,
// Krovetz and Rogaway, "UMAC: Fast and Secure Message Authentication", theorems 1 and 2).
#pragma once

#include "kernels/portable.h"

namespace hwsafe::kernels {

HWSAFE_INLINE uint64_t nh_term(uint64_t words, uint64_t key) {
  const uint32_t first = uint32_t(words) + uint32_t(key);
  const uint32_t second = uint32_t(words >> 32) + uint32_t(key >> 32);
  return uint64_t{first} * second;
}

// `key` has one vector more than `data`.
template <class Team>
HWSAFE_INLINE Vector fingerprint(Team& team, const Vector* data, int vectors, const Vector* key) {
  return team.sum(vectors, [&](int index) {
    const Vector words = team.load_once(data + index);
    const Vector near = key[index], far = key[index + 1];
    return Vector{nh_term(words.low, near.low) + nh_term(words.high, near.high),
                  nh_term(words.low, far.low) + nh_term(words.high, far.high)};
  });
}

}  // namespace hwsafe::kernels
