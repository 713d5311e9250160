#!/bin/sh -e
umask 002
exec "$@"
