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

// One sequence's cache, serialised by llama.cpp. The bytes are not zeroed first: they can be gigabytes.
struct State {
  explicit State(size_t size) : bytes(new uint8_t[size]), size(size) {}
  std::unique_ptr<uint8_t[]> bytes;
  size_t size;
};

template <class T, void (*release)(T*)>
struct Releaser {
  void operator()(T* pointer) const { release(pointer); }
};

// Owns an object of a C API.
template <class T, void (*release)(T*)>
using Owned = std::unique_ptr<T, Releaser<T, release>>;

}  // namespace llamaloop
