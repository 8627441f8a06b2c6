# One image for the driver, Ray's nodes and the MLflow UI:
#   docker build -t policyloop:0.1.0 .
# The default torch has CUDA. Without GPUs, add --build-arg TORCH_INDEX=https://download.pytorch.org/whl/cpu
FROM python:3.11-slim-bookworm

# Spark needs Java and ps. KubeRay's probes use wget.
RUN apt-get update \
    && apt-get install -y --no-install-recommends openjdk-17-jre-headless procps wget \
    && rm -rf /var/lib/apt/lists/*

ARG TORCH_INDEX=https://pypi.org/simple
COPY requirements.txt /src/
RUN pip install --no-cache-dir --index-url "$TORCH_INDEX" "$(grep ^torch== /src/requirements.txt)" \
    && pip install --no-cache-dir -r /src/requirements.txt

COPY setup.cfg pyproject.toml README.md /src/
COPY pipeline /src/pipeline
COPY jobs /src/jobs
RUN pip install --no-cache-dir --no-deps /src && useradd --create-home --uid 1000 policyloop

USER 1000
WORKDIR /home/policyloop
CMD ["policyloop", "--help"]
