// A detector's candidates to its boxes: a threshold, a sort, and non-maximum suppression.
//
// Scores are floats and boxes are doubles, as in the NumPy form, so that both keep the same boxes.
// Of candidates that score the same, the earlier one comes first.

enum Activation { NONE, SIGMOID, SOFTMAX };
enum Suppression { KEEP_ALL, GREEDY, ROTATED };
enum Format { XYXY, YXYX, XYWH, CXCYWH };

const int SORTING_THREADS = 512;
const int SORTED_IN_SHARED_MEMORY = 4096;
const int CHUNK = 128;  // Candidates that are suppressed at once, one for each thread of a block.

// Left, top, right and bottom in the input's pixels.
struct Box {
  double corners[4];
  double score;
  Long label;
  Long candidate;
};

// A rotated box as the Gaussian that has the same centre and covariance.
struct Gaussian {
  double x;
  double y;
  double xx;
  double yy;
  double xy;
  double area;
  Long label;
  Long is_suppressed;
};

struct BoxJob {
  Tensor boxes;       // [images, candidates, 4]
  Tensor scores;      // [images, candidates, classes]
  Tensor objectness;  // [images, candidates], which multiplies the scores.
  Tensor labels;      // [images, candidates], where a candidate has a score for that class alone.
  Tensor count;       // [images], where only so many candidates are real.
  Tensor extras;      // [images, candidates, values]: keypoints, an angle or mask coefficients.
  Long classes;       // A softmax may run over one more score, which stands for no object.
  Long activation;
  Long each_class;  // Whether a candidate is one for each class, and not only for its best.
  Long format;
  Long in_fractions;
  Long suppression;
  Long any_class;  // Whether a box suppresses those of other classes too.
  double max_iou;
  Long most_candidates;
  Long most_boxes;
  Long capacity;  // A power of two, at least the number of candidates.
  Word* keys;     // [images, capacity]
  int* best;      // [images, candidates]: each one's class.
  Box* kept;      // [images, most_boxes]
  Gaussian* gaussians;  // [images, most_candidates], for rotated boxes.
  Long row_width;
  double* rows;  // [images, most_boxes, row_width]: a score, a class, and pixels of the image.
};

// Listed scores are positive, so their bits sort as they do. No key is 0, which is left for padding.
__device__ Word key_of(float score, Long number) {
  return (Word)__float_as_uint(score) << 32 | (0xffffffff - number);
}

__device__ void offer(const BoxJob* job, Image* image, float score, Long number) {
  if (score > 0 && score >= image->min_score)  // A list of a fixed length ends in zeros.
    job->keys[blockIdx.y * job->capacity + atomicAdd(&image->candidates, (Word)1)] =
        key_of(score, number);
}

// A thread takes one candidate, and lists it if it scores enough.
extern "C" __global__ void score_candidates(const BoxJob* job, Image* images) {
  const Tensor scores = job->scores;
  const Long at = thread_number(), classes = job->classes, activation = job->activation;
  Image* image = images + blockIdx.y;
  if (at >= scores.shape[1] || !image->image[0]) return;
  if (job->count.address) {  // Counted as a slice's end is.
    const Long count = (Long)load(job->count);
    if (at >= (count < 0 ? scores.shape[1] + count : count)) return;
  }
  float gain = 1, highest = 0, total = 0;
  if (job->objectness.address) {
    gain = load(job->objectness, at);
    if (activation == SIGMOID) gain = sigmoid(gain);
  }
  if (activation == SOFTMAX) {
    highest = load(scores, at, 0);
    for (Long n = 1; n < scores.shape[2]; n++) highest = fmaxf(highest, load(scores, at, n));
    for (Long n = 0; n < scores.shape[2]; n++) total += expf(load(scores, at, n) - highest);
  }
  const bool each_class = job->each_class;
  float best_score = 0;
  int best = 0;
  for (int n = 0; n < classes; n++) {
    float score = load(scores, at, n);
    if (activation == SIGMOID) score = sigmoid(score);
    if (activation == SOFTMAX) score = expf(score - highest) / total;
    score *= gain;
    if (each_class) offer(job, image, score, at * classes + n);
    if (n == 0 || score > best_score) best_score = score, best = n;
  }
  if (each_class) return;
  if (job->labels.address) best = (int)rintf(load(job->labels, at));
  job->best[blockIdx.y * scores.shape[1] + at] = best;
  offer(job, image, best_score, at);
}

// One block sorts an image's keys.
extern "C" __global__ void BLOCK(SORTING_THREADS) sort_candidates(const BoxJob* job, Image* images) {
  __shared__ Word near[SORTED_IN_SHARED_MEMORY];
  const int count = images[blockIdx.y].candidates;
  int size = 1;
  while (size < count) size *= 2;
  Word* listed = job->keys + blockIdx.y * job->capacity;
  Word* keys = size <= SORTED_IN_SHARED_MEMORY ? near : listed;
  for (int at = threadIdx.x; at < size; at += blockDim.x) keys[at] = at < count ? listed[at] : 0;
  sort_keys(keys, size);
  for (int at = threadIdx.x; at < count; at += blockDim.x) listed[at] = keys[at];
}

__device__ Box box_of(const BoxJob* job, const Image& image, Word key) {
  Box box;
  const Long number = number_of(key);
  box.score = __uint_as_float(key >> 32);
  box.candidate = job->each_class ? number / job->classes : number;
  box.label = job->each_class ? number % job->classes
                              : job->best[blockIdx.y * job->scores.shape[1] + number];
  for (int axis = 0; axis < 2; axis++) {
    const int from = job->format == YXYX ? 1 - axis : axis;
    const double first = load(job->boxes, box.candidate, from);
    const double second = load(job->boxes, box.candidate, from + 2);
    double low = first, high = second;
    if (job->format == XYWH) high = first + second;
    if (job->format == CXCYWH) low = first - second / 2, high = first + second / 2;
    const double unit = job->in_fractions ? image.input[axis] : 1;
    box.corners[axis] = low * unit;
    box.corners[axis + 2] = high * unit;
  }
  return box;
}

__device__ bool suppresses(const Box& better, const Box& other, double max_iou, bool any_class) {
  if (!any_class && better.label != other.label) return false;
  const double *a = better.corners, *b = other.corners;
  const double width = fmin(a[2], b[2]) - fmax(a[0], b[0]);
  if (width <= 0) return false;
  const double height = fmin(a[3], b[3]) - fmax(a[1], b[1]);
  if (height <= 0) return false;
  const double both = (a[2] - a[0]) * (a[3] - a[1]) + (b[2] - b[0]) * (b[3] - b[1]);
  return width * height / fmax(both - width * height, 1e-30) > max_iou;
}

extern "C" __global__ void fit_gaussians(const BoxJob* job, const Image* images) {
  const Image& image = images[blockIdx.y];
  const Long rank = thread_number();
  if (rank >= least(image.candidates, job->most_candidates)) return;
  const Box box = box_of(job, image, job->keys[blockIdx.y * job->capacity + rank]);
  const double width = box.corners[2] - box.corners[0], height = box.corners[3] - box.corners[1];
  const double along = width * width / 12, across = height * height / 12;
  const double angle = load(job->extras, box.candidate, 0), c = cos(angle), s = sin(angle);
  job->gaussians[blockIdx.y * job->most_candidates + rank] = {
      box.corners[0] + width / 2,       box.corners[1] + height / 2,
      along * c * c + across * s * s,   along * s * s + across * c * c,
      (along - across) * c * s,         fabs(width * height),
      job->any_class ? 0 : box.label,   0};
}

// By ProbIoU. Any better box suppresses, kept or not, so each thread can judge its own candidate.
extern "C" __global__ void suppress_rotated(const BoxJob* job, const Image* images) {
  const double TINY = 1e-7, max_iou = job->max_iou;
  const Long rank = thread_number();
  if (rank >= least(images[blockIdx.y].candidates, job->most_candidates)) return;
  Gaussian* all = job->gaussians + blockIdx.y * job->most_candidates;
  const Gaussian own = all[rank];
  // Centres that are farther apart than this overlap too little, whatever the shapes.
  const double far = 4 * (0.5 - log(fmax(1 - (1 - max_iou) * (1 - max_iou), 1e-300)));
  for (Long n = 0; n < rank; n++) {
    const Gaussian& other = all[n];
    if (other.label != own.label) continue;
    const double xx = own.xx + other.xx, yy = own.yy + other.yy, xy = own.xy + other.xy;
    const double x = other.x - own.x, y = other.y - own.y;
    const double determinant = fmax(xx * yy - xy * xy, TINY);
    const double apart = yy * x * x + xx * y * y - 2 * xy * x * y;
    if (apart > far * determinant) continue;
    const double unlike = log(determinant / (own.area * other.area / 36 + TINY)) / 2;
    if (1 - sqrt(1 - exp(-fmax(apart / determinant / 4 + unlike, 0.0))) > max_iou) {
      all[rank].is_suppressed = 1;
      return;
    }
  }
}

// One block goes through an image's sorted candidates, a chunk at a time, until it has enough.
extern "C" __global__ void BLOCK(CHUNK) keep_boxes(const BoxJob* job, Image* images) {
  __shared__ Box chunk[CHUNK];
  __shared__ Word rivals[CHUNK][CHUNK / 64];  // The earlier ones of the chunk that overlap each.
  __shared__ int places[CHUNK];               // Among the kept boxes, or -1.
  __shared__ int total;
  const Image image = images[blockIdx.y];
  const int own = threadIdx.x, most = job->most_boxes;
  const int count = least(image.candidates, job->most_candidates);
  const bool suppressing = job->suppression == GREEDY, any_class = job->any_class;
  const double max_iou = job->max_iou;
  Box* kept = job->kept + blockIdx.y * job->most_boxes;
  int before = 0;
  for (int start = 0; start < count && before < most; start += CHUNK) {
    bool is_left = start + own < count;
    if (is_left && job->suppression == ROTATED)
      is_left = !job->gaussians[blockIdx.y * job->most_candidates + start + own].is_suppressed;
    Box box = {};
    if (is_left) box = box_of(job, image, job->keys[blockIdx.y * job->capacity + start + own]);
    for (int n = 0; suppressing && is_left && n < before; n++)
      is_left = !suppresses(kept[n], box, max_iou, any_class);
    chunk[own] = box;
    places[own] = is_left ? 0 : -1;
    __syncthreads();
    for (int word = 0; word < CHUNK / 64; word++) {
      Word bits = 0;
      for (int n = 64 * word; suppressing && is_left && n < least(own, 64 * word + 64); n++)
        if (places[n] == 0 && suppresses(chunk[n], box, max_iou, any_class))
          bits |= (Word)1 << n % 64;
      rivals[own][word] = bits;
    }
    __syncthreads();
    if (own == 0) {
      Word taken[CHUNK / 64] = {};
      int place = before;
      for (int n = 0; n < CHUNK; n++) {
        if (places[n] < 0) continue;
        Word clashes = 0;
        for (int word = 0; word < CHUNK / 64; word++) clashes |= rivals[n][word] & taken[word];
        places[n] = clashes || place == most ? -1 : place++;
        if (places[n] >= 0) taken[n / 64] |= (Word)1 << n % 64;
      }
      total = place;
    }
    __syncthreads();
    if (places[own] >= 0) kept[places[own]] = box;
    before = total;
    __syncthreads();
  }
  if (own == 0) images[blockIdx.y].kept = before;
}

// The kernels below write the rows of the kept boxes.

__device__ double* start_row(const BoxJob* job, Long number, const Box& box) {
  double* row = job->rows + (blockIdx.y * job->most_boxes + number) * job->row_width;
  row[0] = box.score;
  row[1] = box.label;
  return row + 2;
}

__device__ double inside_image(const Image& image, int axis, double position) {
  return clip(in_image(image, axis, position), 0, image.image[axis]);
}

extern "C" __global__ void write_boxes(const BoxJob* job, const Image* images) {
  const Image& image = images[blockIdx.y];
  const Long number = thread_number();
  if (number >= (Long)image.kept) return;
  const Box box = job->kept[blockIdx.y * job->most_boxes + number];
  double* corners = start_row(job, number, box);
  for (int at = 0; at < 4; at++) corners[at] = inside_image(image, at % 2, box.corners[at]);
}

// After the box come x, y and a score for each keypoint. The model gives `values` for each.
extern "C" __global__ void write_keypoints(
    const BoxJob* job, const Image* images, Long values, Long are_logits) {
  const Image& image = images[blockIdx.y];
  const Long count = job->extras.shape[2] / values, number = thread_number() / count;
  if (number >= (Long)image.kept) return;
  const Long point = thread_number() % count, row = blockIdx.y * job->most_boxes + number;
  const Long candidate = job->kept[row].candidate;
  double* target = job->rows + row * job->row_width + 6 + 3 * point;
  for (int axis = 0; axis < 2; axis++) {
    const double position = load(job->extras, candidate, point * values + axis);
    target[axis] = inside_image(image, axis, position * (job->in_fractions ? image.input[axis] : 1));
  }
  const float score = values == 3 ? load(job->extras, candidate, point * 3 + 2) : 1;
  target[2] = values == 3 && are_logits ? sigmoid(score) : score;
}

// Four corners in order. Stretching skews a box, which then keeps its first side and its area.
extern "C" __global__ void write_rotated(const BoxJob* job, const Image* images, Long stretches) {
  const Image& image = images[blockIdx.y];
  const Long number = thread_number();
  if (number >= (Long)image.kept) return;
  const Box box = job->kept[blockIdx.y * job->most_boxes + number];
  double centre[2], half[2], scale[2];
  for (int axis = 0; axis < 2; axis++) {
    centre[axis] = in_image(image, axis, (box.corners[axis] + box.corners[axis + 2]) / 2);
    half[axis] = (box.corners[axis + 2] - box.corners[axis]) / 2;
    scale[axis] = (double)image.image[axis] / image.size[axis];
  }
  const double angle = load(job->extras, box.candidate, 0);
  double c = cos(angle), s = sin(angle);
  if (stretches) {
    const double growth = hypot(c * scale[0], s * scale[1]);
    c *= scale[0] / growth, s *= scale[1] / growth;
    scale[1] *= scale[0] / growth, scale[0] = growth;
  }
  double* corners = start_row(job, number, box);
  for (int n = 0; n < 4; n++) {
    const double along = (n < 2 ? 1 : -1) * half[0] * scale[0];
    const double across = (n % 3 ? -1 : 1) * half[1] * scale[1];
    corners[2 * n] = centre[0] + along * c - across * s;
    corners[2 * n + 1] = centre[1] + along * s + across * c;
  }
}
