name: converted
version: 87fb7ba55a75
module: ''
labels:
  family: llama
  source: /models/converted.gguf
  revision: c9caaffd7f4cf76050181c9681924fcd293a594344a179b445f4513f5d54766d
  ref: main
  tokenizer: /models/tokenizer
  tabstop_format: '1'
options: {}
metadata:
  files:
    config.json: 508
    model-00001.safetensors: 27608
    model.safetensors.index.json: 1301
    tokenizer.json: 9623
    tokenizer_config.json: 60
context:
  framework_name: tabstop
  framework_versions: {}
  bentoml_version: 1.4.40
  python_version: 3.11.7
signatures: {}
api_version: v1
creation_time: '2026-12-25T18:59:26.309411+00:00'
