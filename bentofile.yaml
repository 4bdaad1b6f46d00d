# The image, its packages and its variables are described in llms/serving/packaging.py.
service: service:Tabstop
include: [/service.py, "/configs/**/*.py", "/llms/**/*.py", "/llms/api/playground/*.*"]
