/* One HTTP request on a libcurl easy handle. */
#include "io/http.h"

#include "base/interrupt.h"

#include <curl/curl.h>
#include <errno.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { MAX_HEADER_BYTES = 64 * 1024, RECEIVE_BUFFER_BYTES = 512 * 1024 };
enum { MAX_UNWANTED_BYTES = 1 << 20 }; /* of an error page, or a redirect's */

struct NppHttpClient {
    CURL *curl;
    char problem[CURL_ERROR_SIZE];
    size_t header_size;
    char headers[MAX_HEADER_BYTES + 1];
};

typedef struct {
    NppHttpClient *client;
    const NppHttpRequest *request;
    FILE *file;
    int64_t size; /* of the file */
    size_t unwanted;
    bool has_body;
    int file_error; /* an errno */
} Transfer;

NppHttpClient *npp_http_new(NppError *error) {
    NppHttpClient *client = calloc(1, sizeof *client);
    if (client) {
        client->curl = curl_easy_init();
    }
    if (!client || !client->curl) {
        free(client);
        npp_error_set(error, "cannot start libcurl");
        return NULL;
    }
    return client;
}

void npp_http_free(NppHttpClient *client) {
    if (client) {
        curl_easy_cleanup(client->curl);
        free(client);
    }
}

static size_t on_header(char *line, size_t one, size_t size, void *context) {
    (void)one;
    NppHttpClient *client = context;
    if (size >= 5 && memcmp(line, "HTTP/", 5) == 0) {
        client->header_size = 0; /* what came before was a proxy's answer, or an interim one */
    }
    if (size > MAX_HEADER_BYTES - client->header_size) {
        return 0;
    }
    memcpy(client->headers + client->header_size, line, size);
    client->header_size += size;
    return size;
}

static size_t on_body(char *bytes, size_t one, size_t size, void *context) {
    (void)one;
    Transfer *transfer = context;
    long status = 0;
    curl_easy_getinfo(transfer->client->curl, CURLINFO_RESPONSE_CODE, &status);
    if (!transfer->file || (status != 200 && status != 206)) {
        transfer->unwanted += size;
        return transfer->unwanted <= MAX_UNWANTED_BYTES ? size : 0;
    }
    if (status == 200 && !transfer->has_body) {
        transfer->size = 0;
        if (ftruncate(fileno(transfer->file), 0) != 0) {
            transfer->file_error = errno;
            return 0;
        }
    }
    transfer->has_body = true;
    if (fwrite(bytes, 1, size, transfer->file) != size) {
        transfer->file_error = errno;
        return 0;
    }
    transfer->size += (int64_t)size;
    return transfer->size <= transfer->request->limit ? size : 0;
}

/* libcurl calls this as data comes, and at least once a second. */
static int on_tick(void *context, curl_off_t total, curl_off_t received, curl_off_t to_send,
                   curl_off_t sent) {
    (void)total, (void)received, (void)to_send, (void)sent;
    const Transfer *transfer = context;
    const NppHttpRequest *request = transfer->request;
    return npp_interrupt_pending() || (transfer->has_body && request->on_progress &&
                                       !request->on_progress(request->context, transfer->size));
}

static CURLcode perform(Transfer *transfer) {
    const NppHttpRequest *request = transfer->request;
    NppHttpClient *client = transfer->client;
    CURL *curl = client->curl;
    curl_easy_reset(curl);
    client->header_size = 0;
    client->problem[0] = '\0';
    curl_easy_setopt(curl, CURLOPT_ERRORBUFFER, client->problem);
    curl_easy_setopt(curl, CURLOPT_URL, request->url);
    curl_easy_setopt(curl, CURLOPT_NOBODY, (long)!request->output);
    curl_easy_setopt(curl, CURLOPT_USERAGENT, "npplua");
    /* Sizes, ranges and hashes are those of the stored bytes. */
    curl_easy_setopt(curl, CURLOPT_ACCEPT_ENCODING, "identity");
    curl_easy_setopt(curl, CURLOPT_BUFFERSIZE, (long)RECEIVE_BUFFER_BYTES);
    curl_easy_setopt(curl, CURLOPT_CONNECTTIMEOUT, request->timeout);
    curl_easy_setopt(curl, CURLOPT_LOW_SPEED_LIMIT, 1L);
    curl_easy_setopt(curl, CURLOPT_LOW_SPEED_TIME, request->timeout);
    curl_easy_setopt(curl, CURLOPT_HEADERFUNCTION, on_header);
    curl_easy_setopt(curl, CURLOPT_HEADERDATA, client);
    curl_easy_setopt(curl, CURLOPT_WRITEFUNCTION, on_body);
    curl_easy_setopt(curl, CURLOPT_WRITEDATA, transfer);
    curl_easy_setopt(curl, CURLOPT_XFERINFOFUNCTION, on_tick);
    curl_easy_setopt(curl, CURLOPT_XFERINFODATA, transfer);
    curl_easy_setopt(curl, CURLOPT_NOPROGRESS, 0L);
    if (request->token) {
        curl_easy_setopt(curl, CURLOPT_HTTPAUTH, CURLAUTH_BEARER);
        curl_easy_setopt(curl, CURLOPT_XOAUTH2_BEARER, request->token);
    }
    if (request->ca_file) {
        curl_easy_setopt(curl, CURLOPT_CAINFO, request->ca_file);
    }
    if (request->ca_folder) {
        curl_easy_setopt(curl, CURLOPT_CAPATH, request->ca_folder);
    }
    if (transfer->size > 0) {
        char range[32];
        (void)snprintf(range, sizeof range, "%" PRId64 "-", transfer->size);
        curl_easy_setopt(curl, CURLOPT_RANGE, range);
    }
    CURLcode code = curl_easy_perform(curl);
    curl_easy_setopt(curl, CURLOPT_NOPROGRESS, 1L); /* closing a connection may tick later */
    return code;
}

bool npp_http_send(NppHttpClient *client, const NppHttpRequest *request, NppHttpResponse *response,
                   NppError *error) {
    Transfer transfer = {.client = client, .request = request};
    if (request->output) {
        transfer.file = fopen(request->output, "abe");
        if (!transfer.file) {
            return npp_fail(error, "cannot write %s: %s", request->output, strerror(errno));
        }
        transfer.size = lseek(fileno(transfer.file), 0, SEEK_END);
    }
    CURLcode code = perform(&transfer);
    if (transfer.file && fclose(transfer.file) != 0) {
        transfer.file_error = errno;
    }
    if (transfer.file_error) {
        return npp_fail(error, "cannot write %s: %s", request->output,
                        strerror(transfer.file_error));
    }
    if (code == CURLE_ABORTED_BY_CALLBACK) {
        return npp_fail(error, NPP_INTERRUPTED);
    }
    client->headers[client->header_size] = '\0';
    *response = (NppHttpResponse){.headers = client->headers};
    if (code != CURLE_OK && transfer.unwanted <= MAX_UNWANTED_BYTES) {
        npp_error_set(error, "%s", client->problem[0] ? client->problem : curl_easy_strerror(code));
        return true;
    }
    char *redirect = NULL;
    curl_easy_getinfo(client->curl, CURLINFO_RESPONSE_CODE, &response->status);
    curl_easy_getinfo(client->curl, CURLINFO_REDIRECT_URL, &redirect);
    response->redirect = redirect;
    return true;
}
