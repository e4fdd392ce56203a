// Answers with a value for each of an image's pixels, from planes that are resized to it.

struct MapJob {
  Tensor planes;  // [images, planes, height, width]
  double level;   // With one plane of floats, class 1 is where it is over this.
  Long is_bicubic;
};

__device__ float sample(const Tensor& planes, Long plane, Between x, Between y) {
  return mix(mix(load(planes, plane, y.low, x.low), load(planes, plane, y.low, x.high), x.share),
             mix(load(planes, plane, y.high, x.low), load(planes, plane, y.high, x.high), x.share),
             y.share);
}

// Of classes that score the same, the first wins. A plane of integers holds the classes themselves.
extern "C" __global__ void best_classes(const MapJob* job, const Image* images) {
  const Image image = images[blockIdx.y];
  const Tensor planes = job->planes;
  const Long width = image.image[0], rows = planes.shape[2], columns = planes.shape[3];
  for (Long at = thread_number(); at < width * image.image[1]; at += thread_count()) {
    const double across = clip(position_of(image, 0, at % width, columns), 0, columns - 1);
    const double down = clip(position_of(image, 1, at / width, rows), 0, rows - 1);
    const Between x = between(across, columns), y = between(down, rows);
    int best = 0;
    if (planes.type >= INT64) {
      best = (int)load(planes, 0, (Long)rint(down), (Long)rint(across));
    } else if (planes.shape[1] == 1) {
      best = sample(planes, 0, x, y) > (float)job->level;
    } else {
      float highest = sample(planes, 0, x, y);
      for (int plane = 1; plane < planes.shape[1]; plane++) {
        const float score = sample(planes, plane, x, y);
        if (score > highest) highest = score, best = plane;
      }
    }
    ((unsigned short*)image.target)[at] = best;
  }
}

// The four cells around a pixel along one axis, with their weights. Those that lie in the input's
// padding, or past the output's edge, repeat the last cell that is for the image.
struct Taps {
  int cells[4];
  float weights[4];
};

__device__ Taps taps_of(const Image& image, int axis, Long pixel, Long cells, bool is_bicubic) {
  const float A = -0.75f;  // The cubic's free parameter, as PyTorch sets it.
  const Long side = image.input[axis], start = image.corner[axis];
  const Long first = start < 0 ? 0 : start * cells / side;
  const Long last = (least(start + image.size[axis], side) * cells + side - 1) / side - 1;
  const double position = position_of(image, axis, pixel, cells), low = floor(position);
  Taps taps;
  for (int n = 0; n < 4; n++) {
    const float far = fabsf((float)(position - low) - (n - 1));
    const bool is_near = n == 1 || n == 2;
    taps.cells[n] = (int)clip(low + n - 1, first, last);
    taps.weights[n] = !is_bicubic ? (is_near ? 1 - far : 0)
                      : is_near   ? ((A + 2) * far - A - 3) * (far * far) + 1
                                  : A * (((far - 5) * far + 8) * far - 4);
  }
  return taps;
}

extern "C" __global__ void resize_plane(const MapJob* job, const Image* images) {
  const Image image = images[blockIdx.y];
  const Tensor planes = job->planes;
  const Long width = image.image[0];
  for (Long at = thread_number(); at < width * image.image[1]; at += thread_count()) {
    const Taps x = taps_of(image, 0, at % width, planes.shape[3], job->is_bicubic);
    const Taps y = taps_of(image, 1, at / width, planes.shape[2], job->is_bicubic);
    float total = 0;
    for (int row = 0; row < 4; row++) {
      float line = 0;
      for (int n = 0; n < 4; n++) line += load(planes, 0, y.cells[row], x.cells[n]) * x.weights[n];
      total += line * y.weights[row];
    }
    ((float*)image.target)[at] = total;
  }
}
