#pragma once

#include <chrono>
#include <cstdint>
#include <memory>
#include <vector>

namespace llamaloop {

using Token = int32_t;
using Tokens = std::vector<Token>;
using RequestId = uint32_t;

using Clock = std::chrono::steady_clock;

inline double milliseconds_since(Clock::time_point start) {
  return std::chrono::duration<double, std::milli>(Clock::now() - start).count();
}

template <class T, void (*release)(T*)>
struct Releaser {
  void operator()(T* pointer) const { release(pointer); }
};

// Owns an object of a C API.
template <class T, void (*release)(T*)>
using Owned = std::unique_ptr<T, Releaser<T, release>>;

}  // namespace llamaloop
