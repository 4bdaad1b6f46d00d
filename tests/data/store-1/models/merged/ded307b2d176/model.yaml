name: merged
version: ded307b2d176
module: ''
labels:
  family: qwen2
  source: /models/merged
  revision: 87dac1b956af79aefc02cb785338c5e31c8add0b604ab597f37bd0f9cbc30996
  ref: main
  tabstop_format: '1'
options: {}
metadata:
  files:
    config.json: 718
    generation_config.json: 195
    model-00001.safetensors: 31032
    model.safetensors.index.json: 989
    tokenizer.json: 10560
    tokenizer_config.json: 60
context:
  framework_name: tabstop
  framework_versions: {}
  bentoml_version: 1.4.40
  python_version: 3.11.7
signatures: {}
api_version: v1
creation_time: '2026-12-25T18:59:26.405421+00:00'
