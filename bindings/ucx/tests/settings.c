/* The settings that libraries built on UCX read, change and read back. */
#include "sides.h"

#include <stdio.h>

static char *printed(ucp_config_t *config)
{
    char *text;
    size_t length;
    FILE *stream = open_memstream(&text, &length);
    ucp_config_print(config, stream, NULL, UCS_CONFIG_PRINT_CONFIG);
    fclose(stream);
    return text;
}

CASE(what_nixl_ucxx_and_mercury_set_is_taken_and_can_be_read_back)
{
    static const char *const changes[][2] = {
        {"NET_DEVICES", "lo,mlx5_0:1"}, {"RNDV_THRESH", "inf"}, {"MAX_RMA_RAILS", "2"},
        {"IB_PCI_RELAXED_ORDERING", "try"}, {"RC_FENCE", "none"}, {"RC_GDA_NUM_CHANNELS", "4"},
        {"MAX_HCA_PER_GPU", "auto"}, {"RNDV_PIPELINE_ERROR_HANDLING", "y"},
        {"ADDRESS_VERSION", "v2"}, {"MAX_COMPONENT_MDS", "32"},
        {"SEG_SIZE", "3M"}, {"PROTO_INFO", "y"}, {"SOCKADDR_TLS_PRIORITY", "rdmacm"},
        {"TLS", "tcp,rc,cuda_copy,cuda_ipc"},
        {"HANDLE_ERRORS", "none"}, {"LOG_LEVEL", "fatal"}, {"CM_REUSEADDR", "y"},
    };
    ucp_params_t params = {.field_mask = UCP_PARAM_FIELD_FEATURES, .features = UCP_FEATURE_TAG};
    ucp_config_t *config;
    ucp_context_h context;
    setenv("UCX_SEG_SIZE", "2M", 1);
    OK(ucp_config_read(NULL, NULL, &config));
    CHECK(strstr(printed(config), "\nUCX_SEG_SIZE=2M\n"));
    for (int i = 0; i < LENGTH(changes); i++) {
        char line[128];
        OK(ucp_config_modify(config, changes[i][0], changes[i][1]));
        snprintf(line, sizeof line, "UCX_%s=%s\n", changes[i][0], changes[i][1]);
        CHECK(strstr(printed(config), line));
    }
    OK(ucp_config_modify(config, "RC_MLX5_SL", "3"));
    CHECK(strstr(printed(config), "\nUCX_IB_SL=3\n") && !strstr(printed(config), "SEG_SIZE=2M"));
    OK(ucp_init(&params, config, &context));
    ucp_cleanup(context);
    ucp_config_release(config);
}

CASE(a_value_that_ucx_refuses_is_refused_though_its_setting_means_nothing)
{
    ucp_config_t *config;
    OK(ucp_config_read(NULL, NULL, &config));
    OK(ucp_config_modify(config, "SEG_SIZE", "3M"));
    IS(UCS_ERR_INVALID_PARAM, ucp_config_modify(config, "SEG_SIZE", "invalid-size"));
    CHECK(logged("UCX_SEG_SIZE=\"invalid-size\" is not valid; expected a size") == 1);
    CHECK(strstr(printed(config), "\nUCX_SEG_SIZE=3M\n"));
    OK(ucp_config_modify(config, "TCP_TX_SEG_SIZE", "invalid-size"));
    ucp_config_release(config);
}

CASE(a_settings_file_is_read_under_the_environment)
{
    char name[64];
    ucp_config_t *config;
    FILE *file = tmpfile();
    fputs("UCX_IB_SL=3\nMPI_UCX_IB_GID_INDEX=4\nUCX_MAX_RNDV_RAILS=5\n", file);
    fflush(file);
    snprintf(name, sizeof name, "/proc/self/fd/%d", fileno(file));
    setenv("UCX_MAX_RNDV_RAILS", "6", 1);
    OK(ucp_config_read("MPI", name, &config));
    const char *text = printed(config);
    CHECK(strstr(text, "UCX_IB_SL=3\n") && strstr(text, "UCX_IB_GID_INDEX=4\n"));
    CHECK(strstr(text, "UCX_MAX_RNDV_RAILS=6\n"));
    ucp_config_release(config);
    OK(ucp_config_read(NULL, "/no/such/file", &config));
    ucp_config_release(config);
}
