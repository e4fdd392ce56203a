// The interpreter's operators that select: NonZero, TopK and NonMaxSuppression. A whole block calls
// each function. Of values that are equal, the earlier one comes first.

const int RUN = 16, SEGMENT = RUN * THREADS;  // The values that a thread and a block scan.
const int MOST_SORTED = 2048, DIGITS = THREADS;

__shared__ Word keys[MOST_SORTED];
__shared__ int tally[THREADS], listed;

// How many values of a segment are not zero, in the runs of the threads before `thread`.
CALLED int count_non_zero(int segment, int thread) {
  const Long from = (Long)segment * SEGMENT + threadIdx.x * RUN;
  int count = 0;
  for (Long at = from; at < least(from + RUN, in[0].size); at++) count += get(in[0], at) != 0;
  tally[threadIdx.x] = count;
  __syncthreads();
  count = 0;
  for (int n = 0; n < thread; n++) count += tally[n];
  __syncthreads();
  return count;
}

// `before` is the count of all earlier segments.
__device__ void list_non_zero(int segment, int before) {
  const Long from = (Long)segment * SEGMENT + threadIdx.x * RUN;
  int column = before + count_non_zero(segment, threadIdx.x);
  for (Long at = from; at < least(from + RUN, in[0].size); at++) {
    if (get(in[0], at) == 0) continue;
    for (int axis = in[0].rank - 1, rest = at; axis >= 0; rest /= (int)in[0].shape[axis--])
      out.cells[axis * out.shape[1] + column].whole = rest % (int)in[0].shape[axis];
    column++;
  }
}

// The bits of a value, changed so that they sort as the values do.
__device__ unsigned order_of(const Array& array, int at) {
  const Cell cell = array.cells[at];
  if (array.kind != REAL) return (int)get(array, at) ^ 0x80000000;
  require(cell.real == cell.real);
  const unsigned bits = cell.real == 0 ? 0 : __float_as_uint(cell.real);
  return bits >> 31 ? ~bits : bits | 0x80000000;
}

// One line of an array, whose values are taken from the best on, some at a time.
struct Ranking {
  const Array& array;
  int first;
  bool is_reversed;
  Word floor, ceiling;  // The keys that are left lie between these.

  __device__ Word key(int at) const {
    const unsigned order = order_of(array, first + at * inner);
    const Word found = (Word)(is_reversed ? ~order : order) << 32 | (0xffffffff - at);
    return floor < found && found < ceiling ? found : 0;
  }

  // Count the keys that are left from `lowest` up, and store as many as fit.
  CALLED int list(Word lowest) const {
    __syncthreads();
    if (threadIdx.x == 0) listed = 0;
    __syncthreads();
    for (int at = threadIdx.x; at < extent; at += THREADS)
      if (const Word own = key(at); own && own >= lowest)
        if (const int place = atomicAdd(&listed, 1); place < MOST_SORTED) keys[place] = own;
    __syncthreads();
    return listed;
  }

  // A key from which `wanted` to twice as many are left, found a byte at a time.
  CALLED Word cut(int wanted) const {
    Word prefix = 0;
    for (int shift = 56, above = 0;; shift -= 8) {
      __syncthreads();
      tally[threadIdx.x] = 0;
      __syncthreads();
      for (int at = threadIdx.x; at < extent; at += THREADS)
        if (const Word own = key(at); own && own >> shift >> 8 == prefix)
          atomicAdd(&tally[own >> shift & (DIGITS - 1)], 1);
      __syncthreads();
      int digit = DIGITS - 1;
      while (above + tally[digit] < wanted) above += tally[digit--];
      prefix = prefix << 8 | digit;
      if (above + tally[digit] <= 2 * wanted) return prefix << shift;
    }
  }

  // Sort the next best into `keys`, and count them. Fewer than `wanted` means that none is left.
  CALLED int next(int wanted) {
    int count = list(0), size = 1;
    if (count > 2 * wanted) count = list(cut(wanted));
    while (size < count) size *= 2;
    for (int at = count + threadIdx.x; at < size; at += THREADS) keys[at] = 0;
    sort_keys(keys, size);
    if (count) ceiling = keys[count - 1];
    return count;
  }
};

__device__ void top_k(int line, int k) {
  Ranking ranking = {in[0], line_start(line, extent), !node.options[1], 0, ~0ull};
  for (int done = 0, count = 1; done < k && count; done += count) {
    count = ranking.next(least(k - done, MOST_SORTED / 2));
    for (int at = threadIdx.x; at < least(count, k - done); at += THREADS)
      out.cells[line_start(line, k) + (done + at) * inner].whole = number_of(keys[at]);
  }
}

struct Corners {
  float low[2], high[2];
};

__device__ Corners corners_of(int box) {
  const Cell* cells = in[0].cells + 4 * box;
  Corners found;
  for (int axis = 0; axis < 2; axis++) {
    const float first = cells[axis].real, second = cells[axis + 2].real;
    require(first == first && second == second);
    found.low[axis] = node.options[0] ? first - second / 2 : fminf(first, second);
    found.high[axis] = node.options[0] ? first + second / 2 : fmaxf(first, second);
  }
  return found;
}

__device__ bool overlap(const Corners& a, const Corners& b, float max_iou) {
  float shared = 1, own = 1, other = 1;
  for (int axis = 0; axis < 2; axis++) {
    const float side = fminf(a.high[axis], b.high[axis]) - fmaxf(a.low[axis], b.low[axis]);
    if (side <= 0) return false;
    shared *= side, own *= a.high[axis] - a.low[axis], other *= b.high[axis] - b.low[axis];
  }
  const float joint = own + other - shared;
  return shared > 0 && joint > 0 && shared / joint > max_iou;
}

// One class of one image. Its row of the result has the number of kept boxes, and then those.
CALLED void suppress(int row) {
  __shared__ Corners chunk[THREADS];
  __shared__ Word rivals[THREADS][THREADS / 64];  // The earlier ones of the chunk that overlap each.
  __shared__ int total;
  const int own = threadIdx.x, most = out.shape[2] - 1, boxes = row / in[1].shape[1] * extent;
  const float max_iou = in[3].cells ? get(in[3]) : 0;
  const Word floor = in[4].cells ? (Word)order_of(in[4], 0) << 32 | 0xffffffff : 0;
  Ranking ranking = {in[1], row * extent, false, floor, ~0ull};
  Cell* kept = out.cells + row * (most + 1) + 1;
  int before = 0;
  for (int count = 2 * THREADS; count >= 2 * THREADS && before < most;) {
    count = ranking.next(2 * THREADS);
    for (int from = 0; from < count && before < most; from += THREADS) {
      const int size = least(THREADS, count - from);
      for (int n = 0; n < THREADS / 64; n++) rivals[own][n] = 0;
      bool is_left = own < size;
      const Corners box = corners_of(boxes + number_of(keys[from + own * is_left]));
      for (int done = 0; done < before; done += THREADS) {
        if (done + own < before) chunk[own] = corners_of(boxes + kept[done + own].whole);
        __syncthreads();
        for (int n = 0; is_left && n < least(THREADS, before - done); n++)
          is_left = !overlap(chunk[n], box, max_iou);
        __syncthreads();
      }
      chunk[own] = box, tally[own] = is_left;
      __syncthreads();
      for (int n = 0; is_left && n < own; n++)
        if (tally[n] && overlap(chunk[n], box, max_iou)) rivals[own][n / 64] |= 1ull << n % 64;
      __syncthreads();
      if (own == 0) {
        Word taken[THREADS / 64] = {};
        int place = before;
        for (int n = 0; n < size && place < most; n++) {
          Word clashes = !tally[n];
          for (int word = 0; word < THREADS / 64; word++) clashes |= rivals[n][word] & taken[word];
          if (clashes) continue;
          for (int word = 0; word < THREADS / 64; word++)
            taken[word] |= (Word)(word == n / 64) << n % 64;
          kept[place++].whole = number_of(keys[from + n]);
        }
        total = place;
      }
      __syncthreads();
      before = total;
    }
  }
  if (own == 0) kept[-1].whole = before;
}

// The image, the class and the box of each that one row kept. `before` is the earlier rows' count.
__device__ void list_kept(int row, int before) {
  const Cell* kept = in[0].cells + row * in[0].shape[2];
  for (int at = threadIdx.x; at < kept[0].whole; at += THREADS) {
    Cell* triple = out.cells + 3 * (before + at);
    triple[0].whole = row / in[0].shape[1], triple[1].whole = row % in[0].shape[1];
    triple[2] = kept[at + 1];
  }
}
