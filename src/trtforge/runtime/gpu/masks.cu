// The masks of the boxes that boxes.cu kept, at the image's size, as COCO's run-length text.
//
// A block makes one mask at a time. No pixel is stored: the threads share out the mask's columns,
// and each goes through its part twice, to count the places where the mask changes and to list them.

const int MASK_THREADS = 256;
const int NO_ROOM = -1;

struct MaskJob {
  const BoxJob* boxes;
  Tensor planes;  // [images, planes, height, width]
  Long has_prototypes;  // Otherwise each candidate has a plane of its own, and no box cuts it.
  double level;
  float* logits;  // [images, blocks, height, width]
  Long room;      // Of each of the two lists below, which all masks share.
  int* edges;
  char* letters;
  int* spans;  // [images, most_boxes, 2]: where a mask's letters start, and their number or NO_ROOM.
  Word edges_taken;
  Word letters_taken;
};

struct Share {
  Long start;  // Of the block's part of a list, or NO_ROOM.
  int before;  // How much of it the threads before this one have.
  int total;
};

// Every thread of the block asks for some of a list's room.
__device__ Share take_room(int wanted, Word* taken, Long room) {
  __shared__ int sums[MASK_THREADS];
  __shared__ Long start;
  sums[threadIdx.x] = wanted;
  __syncthreads();
  for (int gap = 1; gap < MASK_THREADS; gap *= 2) {
    const int earlier = threadIdx.x >= gap ? sums[threadIdx.x - gap] : 0;
    __syncthreads();
    sums[threadIdx.x] += earlier;
    __syncthreads();
  }
  const int total = sums[MASK_THREADS - 1], before = sums[threadIdx.x] - wanted;
  if (threadIdx.x == 0) start = atomicAdd(taken, (Word)total);
  __syncthreads();
  const Share share = {start + total <= room ? start : NO_ROOM, before, total};
  __syncthreads();
  return share;
}

// One axis of the part of an image outside which a mask is empty.
struct Side {
  int first;
  int length;
  int cells;
  double origin;  // The first pixel's position among the cells.
  double step;

  __device__ Between at(int pixel) const {
    return between(clip(origin + pixel * step, 0, cells - 1), cells);
  }
};

__device__ Side side_of(const Image& image, int axis, double low, double high, int cells) {
  const int first = (int)ceil(low), length = (int)ceil(high) - first;
  const double step = (double)image.size[axis] / image.image[axis] * cells / image.input[axis];
  return {first, length < 0 ? 0 : length, cells, position_of(image, axis, first, cells), step};
}

// Goes down the columns, and gives the number of changes in this thread's part of them. Unless the
// window is as tall as the image, each column ends with one empty pixel. So does the last one.
__device__ int find_edges(const Image& image, Side x, Side y, const float* logits, int* edges) {
  const int height = image.image[1], is_tall = y.length == height, span = y.length + !is_tall;
  const Long total = (Long)x.length * span + is_tall, each = total / MASK_THREADS + 1;
  const Long start = threadIdx.x * each, stop = least(start + each, total);
  Long at = start ? start - 1 : 0;
  int column = at / span, row = at % span, count = 0;
  Between across = x.at(column);
  for (bool was_inside = false; at < stop; at++) {
    bool is_inside = false;
    if (row < y.length && column < x.length) {
      const Between down = y.at(row);
      const float *upper = logits + down.low * x.cells, *lower = logits + down.high * x.cells;
      is_inside = mix(mix(upper[across.low], lower[across.low], down.share),
                      mix(upper[across.high], lower[across.high], down.share), across.share) > 0;
    }
    const int position = (x.first + column) * height + y.first + row;
    if (at >= start && is_inside != was_inside && position < image.image[0] * height) {
      if (edges) edges[count] = position;
      count++;
    }
    was_inside = is_inside;
    if (++row == span) row = 0, across = x.at(++column);
  }
  return count;
}

__device__ int run_length(const int* edges, int count, int area, int run) {
  return (run < count ? edges[run] : area) - (run ? edges[run - 1] : 0);
}

// Gives the number of letters for this thread's part of the runs.
__device__ int write_runs(const int* edges, int count, int area, char* letters) {
  const int each = count / MASK_THREADS + 1, start = threadIdx.x * each;
  int written = 0;
  for (int run = start; run < start + each && run <= count; run++) {
    int value = run_length(edges, count, area, run);
    if (run > 2) value -= run_length(edges, count, area, run - 2);
    for (bool has_more = true; has_more; written++) {
      const int group = value & 0x1f;
      value >>= 5;
      has_more = value != (group & 0x10 ? -1 : 0);
      if (letters) letters[written] = 48 + group + (has_more ? 0x20 : 0);
    }
  }
  return written;
}

extern "C" __global__ void BLOCK(MASK_THREADS) write_masks(MaskJob* job, const Image* images) {
  const Image image = images[blockIdx.y];
  const Tensor planes = job->planes;
  const BoxJob* boxes = job->boxes;
  const int area = image.image[0] * image.image[1];
  const float level = job->level;
  const bool is_cut = job->has_prototypes;
  float* logits =
      job->logits + (blockIdx.y * gridDim.x + blockIdx.x) * planes.shape[2] * planes.shape[3];
  for (Long number = blockIdx.x; number < (Long)image.kept; number += gridDim.x) {
    const Long row = blockIdx.y * boxes->most_boxes + number;
    const Long candidate = boxes->kept[row].candidate;
    const double* box = boxes->rows + row * boxes->row_width + 2;
    const Side x = side_of(
        image, 0, is_cut ? box[0] : 0, is_cut ? box[2] : image.image[0], planes.shape[3]);
    const Side y = side_of(
        image, 1, is_cut ? box[1] : 0, is_cut ? box[3] : image.image[1], planes.shape[2]);
    const int left = x.at(0).low, columns = x.length ? x.at(x.length - 1).high + 1 - left : 0;
    const int top = y.at(0).low, rows = y.length ? y.at(y.length - 1).high + 1 - top : 0;
    for (int at = threadIdx.x; at < columns * rows; at += MASK_THREADS) {
      const int i = top + at / columns, j = left + at % columns;
      float logit = is_cut ? 0 : load(planes, candidate, i, j) - level;
      for (int n = 0; is_cut && n < planes.shape[1]; n++)
        logit += load(boxes->extras, candidate, n) * (load(planes, n, i, j) - level);
      logits[i * x.cells + j] = logit;
    }
    __syncthreads();
    const Share found = take_room(find_edges(image, x, y, logits, 0), &job->edges_taken, job->room);
    const bool has_edges = found.total && found.start != NO_ROOM;
    int* edges = job->edges + found.start;
    if (has_edges) find_edges(image, x, y, logits, edges + found.before);
    __syncthreads();
    const int wanted = has_edges ? write_runs(edges, found.total, area, 0) : 0;
    const Share text = take_room(wanted, &job->letters_taken, job->room);
    const bool fits = found.start != NO_ROOM && text.start != NO_ROOM;
    if (has_edges && fits)
      write_runs(edges, found.total, area, job->letters + text.start + text.before);
    if (threadIdx.x == 0) {
      job->spans[2 * row] = text.start;
      job->spans[2 * row + 1] = fits ? text.total : NO_ROOM;
    }
  }
}
