import shutil

import pytest
import yaml

from tests.support import PROJECT, extras

pytestmark = pytest.mark.full


def containers(folder):
    documents = yaml.safe_load_all(extras.run(extras.program("kubectl"), "kustomize", folder))
    pods = (each["spec"]["template"]["spec"] for each in documents if each["kind"] == "Deployment")
    return {container["name"]: container for pod in pods for container in pod["containers"]}


@pytest.mark.parametrize(
    "name", ["tabstop", "tabstop-server", "acme/tabstop", "registry.example:5000/team/completions"]
)
def test_the_gpu_overlay_runs_the_cuda_tag_of_the_image_that_the_base_names(tmp_path, name):
    deploy = shutil.copytree(PROJECT / "deploy", tmp_path / "deploy")
    base = deploy / "base" / "kustomization.yaml"
    base.write_text(base.read_text().replace("newName: tabstop, newTag: latest", f"newName: '{name}', newTag: v2"))
    proxy, mirrored = deploy / "base" / "proxy.yaml", "registry.example/haproxy:lts"
    proxy.write_text(proxy.read_text().replace("haproxy:lts", mirrored))
    for folder, tag in (("base", "v2"), ("gpu", "cuda")):
        assert {each["image"] for each in containers(deploy / folder).values()} == {f"{name}:{tag}", mirrored}


def test_a_gpu_replica_looks_for_the_driver_where_gke_mounts_it():
    variables = {each["name"]: each["value"] for each in containers(PROJECT / "deploy/gpu")["tabstop"]["env"]}
    assert "/usr/local/nvidia/lib64" in variables["LD_LIBRARY_PATH"].split(":")
