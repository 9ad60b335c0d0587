# From the project's root:
#   docker build -f docker/Dockerfile -t dbgext .
#   docker run --rm --cap-add SYS_PTRACE dbgext
FROM debian:12
WORKDIR /dbgext
COPY . .
RUN scripts/setup test
ENV PATH=/dbgext/.venv/bin:$PATH
CMD ["scripts/demo"]
