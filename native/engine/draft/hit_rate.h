#pragma once

#include <algorithm>

namespace llamaloop {

// How often one kind of guess has been right lately. Certainty is left to forced tokens.
class HitRate {
 public:
  HitRate(double assumed = 0.5) : value_(assumed) {}

  double value() const { return std::min(value_, 0.995); }
  void learn(bool is_hit) { value_ += (is_hit - value_) * std::max(1 / ++samples_, 0.03); }

 private:
  double value_;
  double samples_ = 4;  // what the assumption counts for
};

}  // namespace llamaloop
