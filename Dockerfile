# Serves ONNX files, with the light install. docs/serving.md has the commands.
FROM python:3.12-slim

COPY keras_xformer /source/keras_xformer
COPY export/web/page /source/export/web/page
COPY light /source/light
ARG EXTRAS=""
RUN pip install --no-cache-dir "/source/light${EXTRAS:+[$EXTRAS]}"

USER nobody
EXPOSE 8000
HEALTHCHECK CMD ["python", "-c", "import urllib.request as r; r.urlopen('http://127.0.0.1:8000/health')"]
ENTRYPOINT ["keras-xformer", "serve", "--host", "0.0.0.0"]
