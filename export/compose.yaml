# From the checkout:  MODEL=$PWD/runs/shop/saved_model docker compose -f export/compose.yaml up
services:
  ranker:
    image: tensorflow/serving:${SERVING_VERSION:-latest}
    environment:
      # Batching joins only requests of equal shapes; see batching.config before turning it on.
      BATCHING: ${BATCHING:-false}
    # The server does not start if it is given the batching file while batching is off. Compose
    # cannot compare a variable's value, so a shell does.
    entrypoint: [/bin/sh, -c]
    command:
      - |
        case "$$BATCHING" in
          true) set -- --enable_batching=true --batching_parameters_file=/config/batching.config ;;
          false) ;;
          *) echo "BATCHING must be true or false." >&2; exit 1 ;;
        esac
        exec tensorflow_model_server --port=8500 --rest_api_port=8501 \
          --model_config_file=/config/models.config "$$@"
    ports:
      - 127.0.0.1:8500:8500 # gRPC
      - 127.0.0.1:8501:8501 # REST
    volumes:
      - ${MODEL:?Set MODEL to the absolute path of a saved_model directory}:/models/tfreq:ro
      - ./models.config:/config/models.config:ro
      - ./batching.config:/config/batching.config:ro
