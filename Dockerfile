# docker build --build-arg EXTRAS=tpu,gcs --tag REGISTRY/horizonlm .      For GPUs: EXTRAS=cuda,gcs or cuda,s3
FROM python:3.12-slim
ARG EXTRAS=tpu,gcs
ARG GIT_COMMIT=
ENV HORIZONLM_GIT_COMMIT=$GIT_COMMIT
# GKE mounts NVIDIA's driver here.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64
COPY . /source
RUN pip install --no-cache-dir "/source[$EXTRAS]" && rm -rf /source
WORKDIR /work
CMD ["horizonlm", "--help"]
