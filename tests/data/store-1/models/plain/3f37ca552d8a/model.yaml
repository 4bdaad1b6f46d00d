name: plain
version: 3f37ca552d8a
module: ''
labels:
  family: qwen2
  source: /models/plain
  revision: 3f37ca552d8a5baa9ec3e1006874293dbacc7b27444098f5a13a0c4779be86fb
  ref: main
  tabstop_format: '1'
options: {}
metadata:
  files:
    config.json: 755
    generation_config.json: 195
    model.safetensors: 31032
    tokenizer.json: 10560
    tokenizer_config.json: 60
context:
  framework_name: tabstop
  framework_versions: {}
  bentoml_version: 1.4.40
  python_version: 3.11.7
signatures: {}
api_version: v1
creation_time: '2026-12-25T18:59:26.157354+00:00'
