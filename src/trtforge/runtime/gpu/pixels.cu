// Images in other forms to packed RGB bytes. A thread writes one pixel, and a step is in bytes.

typedef long long Long;
typedef unsigned char Byte;

// From any strides. A grey image has a channel step of 0.
extern "C" __global__ void pack_pixels(
    const Byte* source, Long row_step, Long column_step, Long channel_step, Byte* target,
    Long width, Long height) {
  const Long at = (Long)blockIdx.x * blockDim.x + threadIdx.x;
  if (at >= width * height) return;
  const Byte* pixel = source + at / width * row_step + at % width * column_step;
  for (int channel = 0; channel < 3; channel++)
    target[3 * at + channel] = pixel[channel * channel_step];
}

__device__ Byte to_byte(float value) { return fminf(fmaxf(rintf(value), 0), 255); }

// From a video decoder's NV12: a plane of luma, and one with a pair of chroma values for each
// square of four pixels. `red` and `blue` are those colours' shares of luma, in ten-thousandths.
// The target is turned counterclockwise by `turns` quarters.
extern "C" __global__ void convert_nv12(
    const Byte* luma, Long luma_step, const Byte* chroma, Long chroma_step, Byte* target,
    Long width, Long height, Long turns, Long red, Long blue, Long is_full_range) {
  const Long at = (Long)blockIdx.x * blockDim.x + threadIdx.x;
  if (at >= width * height) return;
  const Long row = at / width, column = at % width;
  const Byte* pair = chroma + row / 2 * chroma_step + column / 2 * 2;
  const float level = luma[row * luma_step + column], kr = red / 1e4f, kb = blue / 1e4f;
  const float y = is_full_range ? level : (level - 16) * (255.f / 219);
  const float gain = is_full_range ? 2 : 2 * 255.f / 224;
  const float b = y + gain * (1 - kb) * (pair[0] - 128), r = y + gain * (1 - kr) * (pair[1] - 128);
  const Long to = turns == 0   ? at
                  : turns == 1 ? (width - 1 - column) * height + row
                  : turns == 2 ? width * height - 1 - at
                               : column * height + height - 1 - row;
  target[3 * to] = to_byte(r);
  target[3 * to + 1] = to_byte((y - kr * r - kb * b) / (1 - kr - kb));
  target[3 * to + 2] = to_byte(b);
}
