#!/usr/bin/env bash
# Issues a certificate that a node can use as a server and as a client, from an authority that it
# creates on first use. See docs/operating.md.
#
# Usage: certificates.sh DIR NAME [HOST...]
#   DIR   holds the authority, ca.pem and ca.key, and receives NAME.pem and NAME.key
#   NAME  is the name for tls-writer, and a DNS name at which the node may be reached
#   HOST  is another DNS name or IP address at which it is reached
# The certificate lasts for DAYS days, 365 unless that variable is set, and the authority ten years.
set -euo pipefail

die() {
  echo "certificates.sh: $*" >&2
  exit 2
}

(($# >= 2)) || die "usage: certificates.sh DIR NAME [HOST...]"
dir=$1 name=$2
shift 2
[[ $name =~ ^[A-Za-z0-9][A-Za-z0-9._-]{0,63}$ ]] ||
  die "NAME must have 1 to 64 letters, digits, '.', '_' and '-', and start with a letter or digit"
[[ $name != ca ]] || die "the name ca belongs to the authority"

names=
for host in "$name" "$@"; do
  [[ $host =~ ^[A-Za-z0-9*._:-]+$ ]] || die "$host is neither a DNS name nor an IP address"
  if [[ $host =~ ^[0-9.]+$ || $host == *:* ]]; then names+=,IP:$host; else names+=,DNS:$host; fi
done

umask 077
mkdir -p -- "$dir"
cd -- "$dir"
scratch=$(mktemp -d .new.XXXXXX)
trap 'rm -rf "$scratch"' EXIT

# issue FILE SUBJECT DAYS [OPENSSL_ARGUMENT...]: replaces FILE.key and FILE.pem once both are made.
issue() {
  local file=$1 subject=$2 days=$3
  shift 3
  openssl genpkey -algorithm EC -pkeyopt ec_paramgen_curve:P-256 -out "$scratch/$file.key"
  # The system's configuration would add extensions of its own.
  openssl req -config /dev/null -x509 -key "$scratch/$file.key" -subj "/CN=$subject" \
    -days "$days" -out "$scratch/$file.pem" "$@"
  chmod 644 "$scratch/$file.pem"
  mv "$scratch/$file.key" "$scratch/$file.pem" .
}

if [[ ! -e ca.pem && ! -e ca.key ]]; then
  # The random part keeps two authorities apart while both are trusted, during a rotation.
  issue ca "qs authority $(openssl rand -hex 4)" 3650 \
    -addext basicConstraints=critical,CA:TRUE -addext keyUsage=critical,keyCertSign
  echo "created the authority $dir/ca.pem; keep $dir/ca.key off the nodes"
fi

issue "$name" "$name" "${DAYS:-365}" -CA ca.pem -CAkey ca.key \
  -addext basicConstraints=critical,CA:FALSE -addext keyUsage=critical,digitalSignature \
  -addext extendedKeyUsage=serverAuth,clientAuth -addext "subjectAltName=${names#,}"
echo "issued $dir/$name.pem and $dir/$name.key"
