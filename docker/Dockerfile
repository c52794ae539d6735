# From the repository's root: docker build -f docker/Dockerfile -t simd .
# BASE may be any Debian or Ubuntu image whose python3 is 3.10 or later.
ARG BASE=debian:12-slim

FROM ${BASE} AS python
ARG DEBIAN_FRONTEND=noninteractive
# Not pinned, because a distribution keeps only the latest version of each package.
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install --yes --no-install-recommends ca-certificates python3 python3-venv \
    && rm -rf /var/lib/apt/lists/*

FROM python AS build
COPY . /source
RUN python3 -m venv /opt/simd && /opt/simd/bin/pip install --no-cache-dir '/source[mujoco,classic-control]'

FROM python
ARG DEBIAN_FRONTEND=noninteractive
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install --yes --no-install-recommends \
        curl tini \
        # OpenGL: the dispatch libraries, which NVIDIA's driver plugs into, and Mesa
        libegl1 libgl1 libglu1-mesa libopengl0 libegl-mesa0 libgl1-mesa-dri libosmesa6 \
        xauth xvfb \
        # What the Qt inside Webots and CoppeliaSim loads
        libdbus-1-3 libfontconfig1 libglib2.0-0 libsm6 libxcb-cursor0 libxcb-icccm4 libxcb-image0 \
        libxcb-keysyms1 libxcb-randr0 libxcb-render-util0 libxcb-shape0 libxcb-xinerama0 libxcomposite1 \
        libxcursor1 libxdamage1 libxi6 libxkbcommon-x11-0 libxrandr2 libxrender1 libxtst6 \
        # Webots itself
        libatk1.0-0 libfreeimage3 libnss3 libsndio7.0 libxaw7 libxslt1.1 \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --uid 10001 --user-group --groups video --no-create-home --home-dir /var/lib/simd/home simd \
    && install -d -m 0700 -o simd -g simd /var/lib/simd /var/lib/simd/home \
    && install -d -m 1777 /tmp/.X11-unix
COPY --from=build /opt/simd /opt/simd
COPY systemd/simd.toml /etc/simd/simd.toml
# Older NVIDIA toolkits mount the driver, but not the file by which EGL finds it.
RUN echo '{"file_format_version": "1.0.0", "ICD": {"library_path": "libEGL_nvidia.so.0"}}' \
    > /usr/share/glvnd/egl_vendor.d/10_nvidia.json

# Without "graphics", NVIDIA's runtime leaves out EGL, and rendering falls to the CPU.
ENV NVIDIA_DRIVER_CAPABILITIES=graphics,utility,compute \
    PATH=/opt/simd/bin:$PATH \
    SIMD_CONFIG=/etc/simd/simd.toml \
    SIMD_STATE_DIR=/var/lib/simd \
    USER=simd
USER 10001
WORKDIR /var/lib/simd/home
VOLUME /var/lib/simd
EXPOSE 7463 7464

# The second try is for a daemon with `tls = false`.
HEALTHCHECK --interval=15s --timeout=10s --start-period=60s CMD ["sh", "-c", \
    "for scheme in https http; do curl -fsk -m 4 --noproxy '*' $scheme://127.0.0.1:7463/healthz && exit 0; done; exit 1"]
ENTRYPOINT ["tini", "-s", "--", "simd"]
CMD ["serve", "--host=0.0.0.0", "--port=7463", "--grpc-port=7464"]
