// What all postprocessing kernels share: an engine's outputs, and the images that they are of.
//
// Every kernel takes a `Job` and the batch's `Image` records, and blockIdx.y is the image. Python
// fills a struct by its fields' names, so each field has 8 bytes and a declaration of its own.

typedef long long Long;
typedef unsigned long long Word;
#define BLOCK(threads) __launch_bounds__(threads)

enum Type { FLOAT32, FLOAT16, BFLOAT16, INT64, INT32, INT8, UINT8 };

// A view of an output. The first axis is the image, and a step is in bytes.
struct Tensor {
  const char* address;  // Null where there is no such tensor.
  Long type;
  Long shape[4];
  Long steps[4];
};

// Each pair is x, then y. A row that only pads the batch has an image of size 0.
struct Image {
  Long image[2];
  Long input[2];
  Long size[2];    // Of the image once it is resized.
  Long corner[2];  // Of the resized image in the input.
  double min_score;
  char* target;     // For an answer with a value for each pixel.
  Word not_finite;  // The kernels write this and the fields below, which start at 0.
  Word candidates;
  Word kept;
};

__device__ float from_half(unsigned bits) {
  const unsigned size = (bits & 0x7fff) << 13, sign = (bits & 0x8000) << 16;
  const float value =
      size >= 0x0f800000 ? __uint_as_float(size | 0x7f800000) : __uint_as_float(size) * 0x1p112f;
  return sign ? -value : value;
}

__device__ float value_at(const char* at, Long type) {
  if (type == FLOAT32) return *(const float*)at;
  if (type == FLOAT16) return from_half(*(const unsigned short*)at);
  if (type == BFLOAT16) return __uint_as_float((unsigned)*(const unsigned short*)at << 16);
  if (type == INT64) return *(const Long*)at;
  if (type == INT32) return *(const int*)at;
  return type == INT8 ? *(const signed char*)at : *(const unsigned char*)at;
}

// A value of this block's image.
__device__ float load(const Tensor& tensor, Long i = 0, Long j = 0, Long k = 0) {
  const Long* steps = tensor.steps;
  const Long offset = blockIdx.y * steps[0] + i * steps[1] + j * steps[2] + k * steps[3];
  return value_at(tensor.address + offset, tensor.type);
}

__device__ Long thread_number() { return (Long)blockIdx.x * blockDim.x + threadIdx.x; }
__device__ Long thread_count() { return (Long)gridDim.x * blockDim.x; }
__device__ Long least(Long a, Long b) { return a < b ? a : b; }
__device__ double clip(double value, double low, double high) {
  return fmin(fmax(value, low), high);
}
__device__ float sigmoid(float logit) { return 1 / (1 + expf(-logit)); }

// A key has a score in its high half, and a number, counted downwards, in its low one.
__device__ Long number_of(Word key) { return 0xffffffff - (key & 0xffffffff); }

// A block sorts a power of two of keys, the highest first, in a bitonic network.
__device__ void sort_keys(Word* keys, int size) {
  __syncthreads();
  for (int run = 2; run <= size; run *= 2) {
    for (int gap = run / 2; gap; gap /= 2) {
      for (int pair = threadIdx.x; pair < size / 2; pair += blockDim.x) {
        const int low = 2 * pair - (pair & (gap - 1));
        const Word first = keys[low], second = keys[low + gap];
        if ((first < second) == !(low & run)) keys[low] = second, keys[low + gap] = first;
      }
      __syncthreads();
    }
  }
}

// A position in the input's pixels as one in the image's.
__device__ double in_image(const Image& image, int axis, double position) {
  return (position - image.corner[axis]) * ((double)image.image[axis] / image.size[axis]);
}

// Two neighbours along an axis of an output, and the second one's share.
struct Between {
  int low;
  int high;
  float share;
};

// Where the centre of one of the image's pixels lies in an output that has `cells` along the axis.
__device__ double position_of(const Image& image, int axis, Long pixel, Long cells) {
  const double centre = (pixel + 0.5) * image.size[axis] / image.image[axis];
  return (centre + image.corner[axis]) * cells / image.input[axis] - 0.5;
}

// For a position from 0 to the last cell.
__device__ Between between(double position, Long cells) {
  const int low = (int)position;
  return {low, (int)least(low + 1, cells - 1), (float)(position - low)};
}

__device__ float mix(float low, float high, float share) {
  return low * (1 - share) + high * share;
}

struct FiniteJob {
  Tensor values;  // [images, values]
};

extern "C" __global__ void flag_not_finite(const FiniteJob* job, Image* images) {
  const Tensor values = job->values;
  bool is_finite = true;
  for (Long at = thread_number(); at < values.shape[1]; at += thread_count())
    is_finite &= (__float_as_uint(load(values, at)) & 0x7f800000) != 0x7f800000;
  if (!is_finite) images[blockIdx.y].not_finite = 1;
}
