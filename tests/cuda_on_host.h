// Enough of CUDA C++ for g++ to compile our kernels, and to run each block's threads as fibers.

#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <ucontext.h>

#include <vector>

#define __device__
#define __global__
#define __noinline__
#define __shared__ static
#define __launch_bounds__(threads)

static struct { unsigned x, y; } gridDim, blockDim, blockIdx, threadIdx;

static float __uint_as_float(unsigned bits) { float f; memcpy(&f, &bits, 4); return f; }
static unsigned __float_as_uint(float f) { unsigned bits; memcpy(&bits, &f, 4); return bits; }
template <class T> T atomicAdd(T* at, T more) { T old = *at; *at += more; return old; }
static void atomicMax(int* at, int other) { if (other > *at) *at = other; }

namespace host {
typedef long long A;
const int STACK = 1 << 16, MOST_THREADS = 1024;
static void (*kernel)(A, A, A, A, A, A, A, A, A, A, A, A, A, A, A, A);
static const A* a;
static ucontext_t scheduler, fibers[MOST_THREADS];
static std::vector<char> stacks(STACK * MOST_THREADS);
static bool is_fiber;
static unsigned waiting;

static void call() {
  kernel(a[0], a[1], a[2], a[3], a[4], a[5], a[6], a[7], a[8], a[9], a[10], a[11], a[12], a[13],
         a[14], a[15]);
}

static void resume(unsigned thread, bool is_new) {
  if (is_new) {
    getcontext(&fibers[thread]);
    fibers[thread].uc_stack = {&stacks[thread * STACK], 0, STACK};
    fibers[thread].uc_link = &scheduler;
    makecontext(&fibers[thread], call, 0);
  }
  threadIdx.x = thread, is_fiber = true;
  swapcontext(&scheduler, &fibers[thread]);
  is_fiber = false;
}

// The threads take turns forwards and backwards, so a missing barrier gives a wrong result.
static bool run_block() {
  const unsigned count = blockDim.x;
  waiting = 0;
  resume(count - 1, true);
  if (!waiting) {  // With no barrier, the others need no fibers.
    for (threadIdx.x = count - 1; threadIdx.x--;) call();
    return !waiting;
  }
  for (unsigned thread = count - 1; thread--;) resume(thread, true);
  for (bool forwards = true; waiting == count; forwards = !forwards) {
    waiting = 0;
    for (unsigned n = 0; n < count; n++) resume(forwards ? n : count - 1 - n, false);
  }
  return !waiting;
}
}  // namespace host

static void __syncthreads() {
  host::waiting++;
  if (host::is_fiber) swapcontext(&host::fibers[threadIdx.x], &host::scheduler);
}

// False if only some of a block's threads reach a barrier.
extern "C" bool launch_on_host(
    void* kernel, unsigned x, unsigned y, unsigned threads, const long long* arguments) {
  host::kernel = (decltype(host::kernel))kernel, host::a = arguments;
  gridDim = {x, y}, blockDim = {threads, 1};
  for (blockIdx.y = 0; blockIdx.y < y; blockIdx.y++)
    for (blockIdx.x = x; blockIdx.x--;)
      if (!host::run_block()) return false;
  return true;
}
