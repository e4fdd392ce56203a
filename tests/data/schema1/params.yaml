models:
  net:
    source: data/net.onnx
    data: data/samples.npz
precisions:
- fp16
- auto
batch_sizes:
- 1
- 4
benchmark:
  warmup_ms: 0
  duration_s: 0
  iterations: 2
package:
  allow_emulated: true
  triton: false
