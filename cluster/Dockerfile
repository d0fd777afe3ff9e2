# From the top of the checkout: docker build -f cluster/Dockerfile -t your-registry/distcl .
FROM rayproject/ray:2.61.0-py311-gpu
COPY --chown=ray pyproject.toml setup.py README.md /tmp/distcl/
COPY --chown=ray distcl /tmp/distcl/distcl
COPY --chown=ray configs /tmp/distcl/configs
RUN pip install --no-cache-dir /tmp/distcl
