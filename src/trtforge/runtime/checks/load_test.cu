// The kernels of the load test. Every parameter is an address or a count.

// Sets flags[row] if that row of `actual` differs from row `row % period` of `expected` in any bit.
extern "C" __global__ void flag_differences(
    const unsigned* actual, const unsigned* expected, long long words, long long period,
    unsigned* flags) {
  const long long row = blockIdx.y, stride = (long long)gridDim.x * blockDim.x;
  bool differs = false;
  for (long long at = blockIdx.x * blockDim.x + threadIdx.x; at < words; at += stride)
    differs |= actual[row * words + at] != expected[row % period * words + at];
  if (differs) flags[row] = 1;
}

// Reads and writes a large buffer, which keeps the memory busy and empties the L2 cache.
extern "C" __global__ void stir_memory(unsigned* memory, long long words) {
  const long long at = (long long)blockIdx.x * blockDim.x + threadIdx.x;
  if (at < words) memory[at] += 1;
}
