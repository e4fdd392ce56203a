models:
  detector:
    source: data/yolo.onnx
    data: data/images
    labels: data/labels
    task: detection
    postprocess:
      min_score: 0.25
  split:
    source: data/split.onnx
    data: data/cells.npz
  writer:
    source: hf:data/writer
    data: data/prompts.csv
    shapes:
      prompt: 12
      output: 6
precisions:
- fp16
batch_sizes:
- 2
benchmark:
  warmup_ms: 0
  duration_s: 0
  iterations: 2
package:
  allow_emulated: true
  triton: false
