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

// The weights of up to three neighbouring cells in one pixel, along one axis.
struct Taps {
  int low;
  float weights[3];
};

// One axis of the part of an image outside which a mask is empty. As in masks.py, the grid is
// upsampled by `factor`, and a pixel lies between two of those finer cells.
struct Side {
  int first;
  int length;
  int cells;
  int factor;
  double origin;  // The first pixel's position among the finer cells.
  double step;
  double lowest;
  double highest;

  __device__ float among_cells(int fine) const {
    const float position = (fine + 0.5f) / factor - 0.5f;
    return position < 0 ? 0 : position > cells - 1 ? cells - 1 : position;
  }

  __device__ Taps at(int pixel) const {
    const Between fine = between(clip(origin + pixel * step, lowest, highest), factor * cells);
    const float before = among_cells(fine.low), after = among_cells(fine.high);
    const int low = (int)before;
    const float third = after - low > 1 ? fine.share * (after - low - 1) : 0;
    const float second = mix(before - low, after - low, fine.share) - 2 * third;
    return {low, {1 - second - third, second, third}};
  }
};

__device__ Long common_divisor(Long first, Long second) {
  while (second) {
    const Long rest = first % second;
    first = second, second = rest;
  }
  return first < 0 ? -first : first;
}

// The least factor by which the grid must grow for the image's edges to lie between cells.
__device__ int upsampling(const Image& image, int axis, int cells) {
  const Long edges = common_divisor(image.corner[axis], image.size[axis]) * cells;
  return image.input[axis] / common_divisor(image.input[axis], edges);
}

// A side of a box, on a grid from which the padding is cut.
__device__ Side cut_side(const Image& image, int axis, const double* box, int cells, int factor) {
  const int first = (int)ceil(box[axis]), length = (int)ceil(box[axis + 2]) - first;
  const Long fine = (Long)factor * cells, input = image.input[axis];
  const Long start = image.corner[axis] * fine / input, count = image.size[axis] * fine / input;
  return {first, length < 0 ? 0 : length, cells, factor, position_of(image, axis, first, fine),
          (double)count / image.image[axis], clip(start, 0, fine - 1),
          clip(start + count - 1, 0, fine - 1)};
}

__device__ Side whole_side(const Image& image, int axis, int cells) {
  const double step = (double)image.size[axis] / image.image[axis] * cells / image.input[axis];
  return {0, (int)image.image[axis], cells, 1, position_of(image, axis, 0, cells), step, 0,
          cells - 1.0};
}

// A cell with no weight is not read, since it may lie past the grid.
__device__ float sample(const float* logits, int width, Taps across, Taps down) {
  float sum = 0;
  for (int i = 0; i < 3; i++)
    for (int j = 0; j < 3; j++)
      if (const float weight = down.weights[i] * across.weights[j])
        sum += weight * logits[(down.low + i) * width + across.low + j];
  return sum;
}

// Goes down the columns, and gives the number of changes in this thread's part of them. Unless the
// window is as tall as the image, each column ends with one empty pixel. So does the last one.
__device__ int find_edges(const Image& image, Side x, Side y, const float* logits, int* edges) {
  const int height = image.image[1], is_tall = y.length == height, span = y.length + !is_tall;
  const Long total = (Long)x.length * span + is_tall, each = total / MASK_THREADS + 1;
  const Long start = threadIdx.x * each, stop = least(start + each, total);
  Long at = start ? start - 1 : 0;
  int column = at / span, row = at % span, count = 0;
  Taps across = x.at(column);
  for (bool was_inside = false; at < stop; at++) {
    const bool is_inside =
        row < y.length && column < x.length && sample(logits, x.cells, across, y.at(row)) > 0;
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
  const int tall = planes.shape[2], wide = planes.shape[3];
  const int across = upsampling(image, 0, wide), down = upsampling(image, 1, tall);
  const int factor = across / common_divisor(across, down) * down;
  float* logits = job->logits + (Long)(blockIdx.y * gridDim.x + blockIdx.x) * tall * wide;
  for (Long number = blockIdx.x; number < (Long)image.kept; number += gridDim.x) {
    const Long row = blockIdx.y * boxes->most_boxes + number;
    const Long candidate = boxes->kept[row].candidate;
    const double* box = boxes->rows + row * boxes->row_width + 2;
    const Side x = is_cut ? cut_side(image, 0, box, wide, factor) : whole_side(image, 0, wide);
    const Side y = is_cut ? cut_side(image, 1, box, tall, factor) : whole_side(image, 1, tall);
    const int left = x.at(0).low, top = y.at(0).low;
    const int columns = x.length ? least(x.at(x.length - 1).low + 3, wide) - left : 0;
    const int rows = y.length ? least(y.at(y.length - 1).low + 3, tall) - top : 0;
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
