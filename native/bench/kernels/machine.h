// What the machine can do at best, to judge the kernels against.
#pragma once

namespace llamaloop::kernels {

// Billions of 8-bit multiplications and additions a second, with the instructions of the best set.
double int8_peak(int threads);

// Gigabytes a second, reading huge pages in order.
double memory_bandwidth(int threads);

}  // namespace llamaloop::kernels
