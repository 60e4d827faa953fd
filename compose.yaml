# A gateway with its console, an executor for tool code, PostgreSQL and Redis. See docs/deployment.md.
name: agent-reach

x-agent-reach: &agent-reach
  build: .
  init: true
  restart: unless-stopped
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  stop_grace_period: 100s

services:
  gateway:
    <<: *agent-reach
    command: [serve]
    environment:
      AGENT_REACH_ADMIN_KEY: ${AGENT_REACH_ADMIN_KEY:?Set it in .env}
      AGENT_REACH_SECRET_KEY: ${AGENT_REACH_SECRET_KEY:?Set it in .env}
      AGENT_REACH_DATABASE_URL: postgresql://reach:${POSTGRES_PASSWORD:?Set it in .env}@postgres:5432/reach
      AGENT_REACH_REDIS_URL: redis://:${REDIS_PASSWORD:?Set it in .env}@redis:6379
      AGENT_REACH_EXECUTOR_ENDPOINT: http://executor:9000
      AGENT_REACH_EXECUTOR_SECRET: ${AGENT_REACH_EXECUTOR_SECRET:?Set it in .env}
      AGENT_REACH_WORKERS: ${AGENT_REACH_WORKERS:-1}
    ports: ["${GATEWAY_ADDRESS:-127.0.0.1:8080}:8080"]
    networks: [stores, tools]
    depends_on:
      postgres: {condition: service_healthy}
      redis: {condition: service_healthy}
      executor: {condition: service_healthy}

  # It runs tool code, so it has no key to the gateway and no route to the stores.
  executor:
    <<: *agent-reach
    command: [executor, --host, 0.0.0.0, --port, "9000"]
    environment:
      AGENT_REACH_EXECUTOR_SECRET: ${AGENT_REACH_EXECUTOR_SECRET:?Set it in .env}
    networks: [tools]
    healthcheck:
      test: [CMD, agent-reach, healthcheck, --port, "9000"]
      interval: 5s
      start_period: 30s

  postgres:
    image: postgres:15-bookworm
    restart: unless-stopped
    environment:
      POSTGRES_USER: reach
      POSTGRES_DB: reach
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?Set it in .env}
    volumes: ["postgres:/var/lib/postgresql/data"]
    networks: [stores]
    healthcheck:
      # Over TCP, as the server that sets up a new volume listens only on a socket.
      test: [CMD, pg_isready, --host, 127.0.0.1, --username, reach]
      interval: 2s
      start_period: 60s

  redis:
    image: redis:7.0-bookworm
    restart: unless-stopped
    command:
      - redis-server
      - --appendonly
      - "yes"
      - --appendfsync
      - always
      - --save
      - "300 1"
      - --maxmemory-policy
      - noeviction
      - --requirepass
      - ${REDIS_PASSWORD:?Set it in .env}
    environment:
      REDISCLI_AUTH: ${REDIS_PASSWORD:?Set it in .env}
    volumes: ["redis:/data"]
    networks: [stores]
    healthcheck:
      test: [CMD-SHELL, "redis-cli ping | grep -q PONG"]
      interval: 2s
      start_period: 60s

networks:
  stores: {internal: true}
  tools: {}

volumes:
  postgres: {}
  redis: {}
