// Reads a prompt, and prints the logits after it. Usage: app MODEL [VARIABLE VALUE]...
// It sets those variables itself, as an app must that no shell starts.
#define _POSIX_C_SOURCE 200112L  // NOLINT(bugprone-reserved-identifier)
#include <llama.h>
#include <stdio.h>
#include <stdlib.h>

enum { kTokens = 400 };

int main(int count, char** words) {
  if (count < 2) return 2;
  for (int i = 2; i + 1 < count; i += 2) setenv(words[i], words[i + 1], 1);

  llama_backend_init();
  struct llama_model* model = llama_model_load_from_file(words[1], llama_model_default_params());
  if (model == NULL) return 1;
  struct llama_context_params params = llama_context_default_params();
  params.n_threads = params.n_threads_batch = 1;
  struct llama_context* context = llama_init_from_model(model, params);
  if (context == NULL) return 1;

  const int vocabulary = llama_vocab_n_tokens(llama_model_get_vocab(model));
  llama_token prompt[kTokens];
  for (int i = 0; i < kTokens; ++i) prompt[i] = (i * i + 5) % vocabulary;
  if (llama_decode(context, llama_batch_get_one(prompt, kTokens)) != 0) return 1;
  const float* logits = llama_get_logits_ith(context, -1);
  for (int i = 0; i < vocabulary; ++i) printf("%.9g\n", logits[i]);

  llama_free(context);
  llama_model_free(model);
  return 0;
}
