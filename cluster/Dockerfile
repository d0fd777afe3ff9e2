# From the top of the checkout: docker build -f cluster/Dockerfile -t your-registry/distcl .
# Torch brings its own CUDA 13, so the nodes need NVIDIA's driver 580 or later, and a T4 or a newer GPU.
FROM rayproject/ray:2.61.0-py311-gpu
COPY pyproject.toml setup.py README.md /opt/distcl/
COPY distcl /opt/distcl/distcl
COPY configs /opt/distcl/configs
# Those folders are root's, so the image's user builds from a copy.
RUN copy=$(mktemp -d) && cp -r /opt/distcl/. "$copy" && pip install --no-cache-dir "$copy" && rm -r "$copy"
