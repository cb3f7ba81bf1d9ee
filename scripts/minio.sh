# shellcheck shell=bash
# Sourced after common.sh and before the tests, which run MinIO on loopback as a real S3 server.

# Exports QS_TEST_MINIO, the path of the program, installing conda-forge's build if need be. If that
# fails, the tests that need it are skipped, or fail where CI=true.
provide_minio() {
  export MINIO_UPDATE=off
  export QS_TEST_MINIO=${QS_TEST_MINIO:-$(conda_program minio-server minio)}
  if [[ -z $QS_TEST_MINIO ]]; then
    echo "No MinIO for the S3 tests: install micromamba, or set QS_TEST_MINIO" >&2
  fi
}
