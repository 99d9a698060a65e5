# The trained sentence encoder all-MiniLM-L6-v2 (Apache-2.0), downloaded from Hugging Face on first use (86 MiB).
name: all-MiniLM-L6-v2
onnx: hf://Xenova/all-MiniLM-L6-v2/onnx/model.onnx
profiles:
  - input_ids: &tokens {min: 1x8, opt: 8x128, max: 16x256}
    attention_mask: *tokens
    token_type_ids: *tokens
