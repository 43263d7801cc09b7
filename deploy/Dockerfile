# From the repository's root, after `npm run package`:
#   docker build -f deploy/Dockerfile -t llamaloop release
#   docker run -p 8080:8080 -v llamaloop:/data -e LLAMALOOP_API_KEY=secret llamaloop
FROM node:20-bookworm-slim

WORKDIR /app
RUN --mount=target=/packages npm install --ignore-scripts /packages/*.tgz && install -d -o node /data

USER node
ENV LLAMALOOP_HOME=/data HF_HOME=/data/huggingface LLAMALOOP_HOST=0.0.0.0
VOLUME /data
EXPOSE 8080
HEALTHCHECK --start-period=30m CMD ["node", "-e", "fetch('http://127.0.0.1:8080/health').then((r) => process.exit(r.ok ? 0 : 1))"]
ENTRYPOINT ["node", "node_modules/llamaloop/dist/cli/main.js"]
CMD ["serve"]
