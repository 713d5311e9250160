#!/bin/sh -e
# Stands in for a slow system install, such as UCX or a newer NCCL.
install -D -m 644 docker/site.conf /opt/site/site.conf
mkdir -p /opt/site/bin
printf '#!/bin/sh\ncat /opt/site/site.conf\n' >/opt/site/bin/site-info
chmod 755 /opt/site/bin/site-info
site-info
