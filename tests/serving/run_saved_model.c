/* Runs a SavedModel through TensorFlow's C API, as TF Serving does: no Python, and XLA off.
 *
 * Usage: run_saved_model FOLDER OUTPUT... < request
 * The request has, for each input: name, type number, rank and sizes on one line, then a line for
 * each value. A tensor is named OPERATION:INDEX. The outputs are printed a value a line.
 */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "tensorflow/c/c_api.h"
#include "tensorflow/c/tf_tstring.h"

enum { MAX_TENSORS = 64, MAX_RANK = 4, MAX_LINE = 4096 };

static void check(TF_Status *status) {
  if (TF_GetCode(status) == TF_OK) return;
  fprintf(stderr, "%s\n", TF_Message(status));
  exit(1);
}

static TF_Output find(TF_Graph *graph, char *name) {
  char *colon = strrchr(name, ':');
  *colon = '\0';
  return (TF_Output){TF_GraphOperationByName(graph, name), atoi(colon + 1)};
}

static TF_Tensor *read_tensor(int type, int rank) {
  int64_t sizes[MAX_RANK], count = 1;
  char line[MAX_LINE];
  for (int i = 0; i < rank; count *= sizes[i++])
    if (scanf("%ld", &sizes[i]) != 1) exit(2);
  getchar();
  size_t width = type == TF_STRING ? sizeof(TF_TString) : TF_DataTypeSize(type);
  TF_Tensor *tensor = TF_AllocateTensor(type, sizes, rank, count * width);
  void *data = TF_TensorData(tensor);
  for (int64_t i = 0; i < count && fgets(line, MAX_LINE, stdin); i++) {
    if (type == TF_FLOAT) ((float *)data)[i] = atof(line);
    if (type == TF_DOUBLE) ((double *)data)[i] = atof(line);
    if (type == TF_INT32) ((int32_t *)data)[i] = atoi(line);
    if (type == TF_BOOL) ((char *)data)[i] = line[0] == 'T';
    if (type == TF_STRING) {
      TF_StringInit((TF_TString *)data + i);
      TF_StringCopy((TF_TString *)data + i, line, strlen(line) - 1);
    }
  }
  return tensor;
}

static void print_tensor(TF_Tensor *tensor) {
  for (int64_t i = 0; i < TF_TensorElementCount(tensor); i++) {
    if (TF_TensorType(tensor) == TF_STRING) {
      TF_TString *text = (TF_TString *)TF_TensorData(tensor) + i;
      printf("%.*s\n", (int)TF_StringGetSize(text), TF_StringGetDataPointer(text));
    } else {
      printf("%.9g\n", ((float *)TF_TensorData(tensor))[i]);
    }
  }
}

int main(int argc, char **argv) {
  TF_Status *status = TF_NewStatus();
  TF_Graph *graph = TF_NewGraph();
  const char *tag = "serve";
  TF_Session *session = TF_LoadSessionFromSavedModel(TF_NewSessionOptions(), NULL, argv[1], &tag,
                                                     1, graph, NULL, status);
  check(status);

  TF_Output inputs[MAX_TENSORS], outputs[MAX_TENSORS];
  TF_Tensor *given[MAX_TENSORS], *results[MAX_TENSORS];
  char name[MAX_LINE];
  int count = 0, type, rank;
  for (; scanf("%4095s %d %d", name, &type, &rank) == 3; count++) {
    inputs[count] = find(graph, name);
    given[count] = read_tensor(type, rank);
  }
  for (int i = 2; i < argc; i++) outputs[i - 2] = find(graph, argv[i]);
  TF_SessionRun(session, NULL, inputs, given, count, outputs, results, argc - 2, NULL, 0, NULL,
                status);
  check(status);
  for (int i = 0; i < argc - 2; i++) print_tensor(results[i]);
  return 0;
}
