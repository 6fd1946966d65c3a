// Vectors, and the choice of instruction set at run time. A kernel is written once, as a generic
// lambda over the register size, and `with_simd` compiles it for each instruction set.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <string>
#include <type_traits>
#include <utility>

#include "../tensors.h"

#define ALWAYS_INLINE __attribute__((always_inline))

namespace iou_d2 {

enum class Isa { baseline, avx2, avx512 };

// The best instruction set that the processor has, capped by IOU_D2_CPU.
inline Isa choose_isa() {
  Isa best = Isa::baseline;
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) best = Isa::avx2;
  if (__builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
      __builtin_cpu_supports("avx512vl"))
    best = Isa::avx512;
#endif
  const char* setting = std::getenv("IOU_D2_CPU");
  const std::string cap = setting ? setting : "avx512";
  STD_TORCH_CHECK(cap == "baseline" || cap == "avx2" || cap == "avx512",
                  "IOU_D2_CPU must be baseline, avx2 or avx512, not '", cap, "'");
  return std::min(best, cap == "baseline" ? Isa::baseline : cap == "avx2" ? Isa::avx2 : best);
}

#ifdef __x86_64__
template <class Kernel>
__attribute__((target("avx2,fma"), flatten)) void run_avx2(const Kernel& kernel) {
  kernel(std::integral_constant<int, 32>{});
}

template <class Kernel>
__attribute__((target("avx512f,avx512bw,avx512dq,avx512vl,fma"), flatten)) void run_avx512(
    const Kernel& kernel) {
  kernel(std::integral_constant<int, 64>{});
}
#endif

template <class Kernel>
void with_simd(Isa isa, const Kernel& kernel) {
#ifdef __x86_64__
  if (isa == Isa::avx512) return run_avx512(kernel);
  if (isa == Isa::avx2) return run_avx2(kernel);
#endif
  kernel(std::integral_constant<int, 16>{});
}

template <class T, int N>
struct VectorOf {
  typedef T type __attribute__((vector_size(N * sizeof(T))));
};

// A register of float or double that loads from and stores to any feature type.
template <class Real, int Bytes>
struct Simd {
  static constexpr int kLanes = Bytes / sizeof(Real);
  using Vec = typename VectorOf<Real, kLanes>::type;
  using Bits =
      typename VectorOf<std::conditional_t<sizeof(Real) == 8, uint64_t, uint32_t>, kLanes>::type;
  using Shorts = typename VectorOf<uint16_t, kLanes>::type;

  // All ones where the top bit is set. GCC would compile a comparison of these wide vectors lane
  // by lane, since it lowers it before it knows the instruction set.
  ALWAYS_INLINE static Bits sign_mask(Bits bits) { return 0 - (bits >> (8 * sizeof(Real) - 1)); }

  ALWAYS_INLINE static Vec abs(Vec value) { return Vec(Bits(value) << 1 >> 1); }

  ALWAYS_INLINE static Vec select(Bits mask, Vec set, Vec unset) {
    return Vec((mask & Bits(set)) | (~mask & Bits(unset)));
  }

  template <class T>
  ALWAYS_INLINE static Vec load(const T* from) {
    if constexpr (std::is_same_v<T, Real>) {
      Vec value;
      std::memcpy(&value, from, sizeof value);
      return value;
    } else {
      Shorts raw;
      std::memcpy(&raw, from, sizeof raw);
      const Bits bits = __builtin_convertvector(raw, Bits);
      if constexpr (std::is_same_v<T, c10::BFloat16>) {
        return Vec(bits << 16);
      } else {
        // Multiplying by 2^112 rebiases the exponent, subnormals included.
        const Bits finite = Bits(Vec((bits & 0x7fff) << 13) * 0x1p112f);
        const Bits special = sign_mask(0x7bff - (bits & 0x7c00)) & 0x7f800000;
        return Vec(finite | special | (bits & 0x8000) << 16);
      }
    }
  }

  template <class T>
  ALWAYS_INLINE static void store(T* to, Vec value) {
    if constexpr (std::is_same_v<T, Real>) {
      std::memcpy(to, &value, sizeof value);
    } else if constexpr (std::is_same_v<T, c10::BFloat16>) {
      const Bits bits = Bits(value), nan = sign_mask(0x7f800000 - (bits & 0x7fffffff));
      const Bits nearest_even = (bits + 0x7fff + ((bits >> 16) & 1)) >> 16;
      const Shorts raw = __builtin_convertvector(nearest_even | (nan & 0x7fc0), Shorts);
      std::memcpy(static_cast<void*>(to), &raw, sizeof raw);
    } else {
      for (int lane = 0; lane < kLanes; ++lane) to[lane] = T(value[lane]);
    }
  }

  ALWAYS_INLINE static Real total(Vec value) {
    if constexpr (kLanes == 2) {
      return value[0] + value[1];
    } else {
      using Half = Simd<Real, Bytes / 2>;
      typename Half::Vec halves[2];
      std::memcpy(halves, &value, sizeof value);
      return Half::total(halves[0] + halves[1]);
    }
  }

  // to[c][r] = from[r][c] for a square of kLanes, by log2(kLanes) rounds of interleaving.
  template <class From, class To>
  ALWAYS_INLINE static void transpose(const From* from, int64_t from_stride, To* to,
                                      int64_t to_stride) {
    Vec rows[kLanes], next[kLanes];
    constexpr auto lanes = std::make_integer_sequence<int, kLanes>{};
#pragma GCC unroll 16
    for (int r = 0; r < kLanes; ++r) rows[r] = load(from + r * from_stride);
#pragma GCC unroll 4
    for (int round = 1; round < kLanes; round *= 2) {
#pragma GCC unroll 8
      for (int r = 0; r < kLanes / 2; ++r) {
        next[2 * r] = interleave<0>(rows[r], rows[r + kLanes / 2], lanes);
        next[2 * r + 1] = interleave<kLanes / 2>(rows[r], rows[r + kLanes / 2], lanes);
      }
#pragma GCC unroll 16
      for (int r = 0; r < kLanes; ++r) rows[r] = next[r];
    }
#pragma GCC unroll 16
    for (int r = 0; r < kLanes; ++r) store(to + r * to_stride, rows[r]);
  }

 private:
  template <int First, int... Lane>
  ALWAYS_INLINE static Vec interleave(Vec a, Vec b, std::integer_sequence<int, Lane...>) {
#ifdef __clang__
    return __builtin_shufflevector(a, b, (First + Lane / 2 + Lane % 2 * kLanes)...);
#else
    return __builtin_shuffle(a, b, Bits{(First + Lane / 2 + Lane % 2 * kLanes)...});
#endif
  }
};

// A [pixels, channels] matrix with any strides.
template <class T>
struct Strided {
  T* data;
  int64_t pixel, channel;
};

// Copies between layouts and precisions, with vectors wherever each side has a unit stride.
template <class From, class To>
__attribute__((noinline)) void copy_matrix(Isa isa, Strided<const From> from, Strided<To> to,
                                           int rows, int columns) {
  if (from.channel != 1) {
    std::swap(from.pixel, from.channel);
    std::swap(to.pixel, to.channel);
    std::swap(rows, columns);
  }
  with_simd(isa, [=](auto bytes) ALWAYS_INLINE {
    using S = Simd<Sum<From>, decltype(bytes)::value>;
    constexpr int n = S::kLanes;
    const bool whole_vectors = from.channel == 1 && columns >= n;
    // The last vector overlaps the one before it instead of running past the end.
    if (whole_vectors && to.channel == 1) {
      for (int r = 0; r < rows; ++r)
        for (int next = 0; next < columns; next += n) {
          const int c = std::min(next, columns - n);
          S::store(to.data + r * to.pixel + c, S::load(from.data + r * from.pixel + c));
        }
    } else if (whole_vectors && to.pixel == 1 && rows >= n) {
      // Walk along the planes of whichever side is NCHW, so that it streams.
      const bool by_rows = from.pixel > to.channel;
      const int outer = by_rows ? rows : columns, inner = by_rows ? columns : rows;
      for (int i = 0; i < outer; i += n)
        for (int j = 0; j < inner; j += n) {
          const int r = std::min(by_rows ? i : j, rows - n);
          const int c = std::min(by_rows ? j : i, columns - n);
          S::transpose(from.data + r * from.pixel + c, from.pixel, to.data + c * to.channel + r,
                       to.channel);
        }
    } else {
      for (int r = 0; r < rows; ++r)
        for (int c = 0; c < columns; ++c)
          to.data[r * to.pixel + c * to.channel] =
              To(Sum<From>(from.data[r * from.pixel + c * from.channel]));
    }
  });
}

}  // namespace iou_d2
