# From the repository's root: docker build -f examples/deploy/Dockerfile -t qs:0.2.0 .
FROM debian:12-slim AS build
COPY third_party/packages/library.txt third_party/packages/program.txt /packages/
RUN apt-get update \
 && grep -hv '^#' /packages/*.txt | xargs apt-get install -y --no-install-recommends
COPY . /src
RUN cmake -S /src -B /build -G Ninja \
      -DQS_BUILD_TESTS=OFF -DQS_BUILD_EXAMPLES=OFF -DQS_BUILD_BENCHMARKS=OFF \
 && cmake --build /build \
 && cmake --install /build --prefix /usr/local --strip

FROM debian:12-slim
RUN apt-get update \
 && apt-get install -y --no-install-recommends \
      ca-certificates libabsl20220623 libc-ares2 libcsv3 libcurl4 libfmt9 libgrpc++1.51 \
      libprotobuf32 libpugixml1v5 \
      librocksdb7.8 libspdlog1.10 libssl3 libxxhash0 libyaml-0-2 libyaml-cpp0.7 libzstd1 \
 && rm -rf /var/lib/apt/lists/* \
 && install -d -o 10001 -g 10001 /var/lib/qs
COPY --from=build /usr/local/bin/qs /usr/local/bin/qs
USER 10001:10001
VOLUME /var/lib/qs
EXPOSE 7400
# The image has no settings, since they would override a mounted file's. Give it a --config, or
# --listen 0.0.0.0:7400 and --dir /var/lib/qs/data: the volume's top level may hold lost+found.
# For a root, first run the image once with `init --dir /var/lib/qs/data` and the same volume.
# The server refuses to start without a token file and a certificate, or --insecure.
# Stop it with `docker stop --time 45`, to leave room for the drain.
ENTRYPOINT ["qs"]
CMD ["serve"]
