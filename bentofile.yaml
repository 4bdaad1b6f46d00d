service: service:Tabstop
include: [service.py, "llms/**/*.py", "configs/**/*.py"]
envs: [{name: BENTOML_DO_NOT_TRACK, value: "true"}]
