# One image for every role. With no arguments, it runs the default job.
#
#   docker build -t trainer .
#   docker build -t trainer:gpu --build-arg GPU=true .
#
# BASE_IMAGE needs glibc, and Python 3.11 to 3.14 with venv. docs/platforms.md shows how to add
# a model and data of your own.
ARG BASE_IMAGE=python:3.12-slim

FROM ${BASE_IMAGE} AS build
ARG GPU=false
ENV PIP_NO_CACHE_DIR=1
WORKDIR /src
RUN python3 -m venv /opt/trainer

# The dependencies get a layer of their own, so a change to the code does not fetch them again.
# CUDA comes from TensorFlow's wheels, so the GPU variant needs only the host's driver.
COPY pyproject.toml ./
RUN python3 -c 'import tomllib; project = tomllib.load(open("pyproject.toml", "rb"))["project"]; extras = project["optional-dependencies"]; print(*project["dependencies"], *(each for name in ("delta", "estimator", "kafka", "serve") for each in extras[name]), sep="\n")' > requirements.txt \
    && case "$GPU" in \
        true) echo 'tensorflow[and-cuda]' >> requirements.txt ;; \
        false) ;; \
        *) echo "GPU is '$GPU'. Give true or false." >&2; exit 2 ;; \
    esac
RUN /opt/trainer/bin/python -m pip install -r requirements.txt

COPY README.md ./
COPY configs configs
COPY trainer trainer
RUN /opt/trainer/bin/python -m pip install --no-deps .

FROM ${BASE_IMAGE}
COPY --from=build /opt/trainer /opt/trainer
# A new Docker volume takes the owner of the folder that it is mounted on.
RUN install -d -o 10001 -g 10001 /work /work/runs /volume
# Under a read-only root file system, only /tmp can hold the caches that libraries put in HOME.
ENV PATH=/opt/trainer/bin:$PATH \
    HOME=/tmp \
    USER=trainer \
    PYTHONUNBUFFERED=1 \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility
# A number, so that Kubernetes can tell that it is not root.
USER 10001:10001
WORKDIR /work
# No shell stands between a signal and the trainer.
ENTRYPOINT ["python", "-m", "trainer"]
CMD []
