# A proxy, for `qs serve --config`. docs/settings.md lists every setting.
role: proxy
dir: /var/lib/qs
upstream: [replica-1.example.net:7400, replica-2.example.net:7400]
cache-soft-limit: 200GiB
cache-hard-limit: 250GiB

# Programs on this host read over gRPC or HTTP.
listen: 127.0.0.1:7400
http-listen: 127.0.0.1:7401
admin-listen: 7402

token-file: /etc/qs/tokens
upstream-token-file: /etc/qs/upstream-token
tls-ca: /etc/qs/ca.pem
