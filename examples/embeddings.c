/* Embed sentences with MiniLM, and print how like the first one each is. No Python runs.
 *
 *   python examples/embeddings_export.py minilm
 *   drypoint build minilm/model.dry --name minilm -o minilm
 *   cc -O2 examples/embeddings.c -Iminilm -Lminilm -lminilm -lm -lpthread -o embed
 *   ./embed minilm/vocab.txt "A cat sits on the mat." "A kitten lies on a rug." "Shares fell."
 *
 * The tokenizer here is WordPiece for ASCII text. A real program would use a library for that.
 */
#include <ctype.h>
#include <stdio.h>
#include <string.h>

#include "minilm.h"

enum { MAX_WORDS = 1 << 16, MAX_WORD = 128, MAX_SENTENCES = 64, MAX_TOKENS = 256 };

static char vocabulary[MAX_WORDS][MAX_WORD];
static int words;

static int find(const char *piece) {
  for (int id = 0; id < words; id++)
    if (!strcmp(vocabulary[id], piece)) return id;
  return -1;
}

/* Append the longest pieces that spell a word, or else [UNK]. Gives the new number of tokens. */
static int add_word(const char *word, int length, int64_t *ids, int first) {
  int count = first;
  for (int start = 0, end; start < length && count < MAX_TOKENS - 1; start = end) {
    int id = -1;
    for (end = length; end > start; end--) {
      char piece[MAX_WORD];
      snprintf(piece, sizeof piece, "%s%.*s", start ? "##" : "", end - start, word + start);
      for (char *letter = piece; *letter; letter++) *letter = (char)tolower((unsigned char)*letter);
      if ((id = find(piece)) >= 0) break;
    }
    if (id < 0) {
      ids[first] = find("[UNK]");
      return first + 1;
    }
    ids[count++] = id;
  }
  return count;
}

static int tokenize(const char *text, int64_t *ids) {
  int count = 0;
  ids[count++] = find("[CLS]");
  for (int length; *text; text += length) {
    length = 1;
    while (isalnum((unsigned char)text[0]) && isalnum((unsigned char)text[length])) length++;
    if (!isspace((unsigned char)*text)) count = add_word(text, length, ids, count);
  }
  ids[count++] = find("[SEP]");
  return count;
}

int main(int argc, char **argv) {
  int sentences = argc - 2;
  FILE *file = sentences > 0 && sentences <= MAX_SENTENCES ? fopen(argv[1], "r") : NULL;
  if (!file) {
    fprintf(stderr, "usage: %s vocab.txt SENTENCE...\n", argv[0]);
    return 2;
  }
  for (; words < MAX_WORDS && fgets(vocabulary[words], MAX_WORD, file); words++)
    vocabulary[words][strcspn(vocabulary[words], "\n")] = 0;
  fclose(file);

  static int64_t tokens[MAX_SENTENCES][MAX_TOKENS], ids[MAX_SENTENCES * MAX_TOKENS], mask[MAX_SENTENCES * MAX_TOKENS];
  int counts[MAX_SENTENCES], longest = 0;
  for (int row = 0; row < sentences; row++) {
    counts[row] = tokenize(argv[2 + row], tokens[row]);
    if (counts[row] > longest) longest = counts[row];
  }
  for (int row = 0; row < sentences; row++) {
    for (int column = 0; column < counts[row]; column++) {
      ids[row * longest + column] = tokens[row][column];
      mask[row * longest + column] = 1;
    }
  }

  const int64_t shape[] = {sentences, longest};
  dry_tensor inputs[] = {{ids, DRY_I64, 2, shape}, {mask, DRY_I64, 2, shape}}, output;
  minilm_model *model = minilm_open(0);
  if (minilm_forward(model, inputs, &output)) {
    fprintf(stderr, "%s\n", minilm_error(model));
    minilm_close(model);
    return 1;
  }
  const float *embeddings = output.data;
  for (int64_t row = 0, width = output.shape[1]; row < sentences; row++) {
    float similarity = 0;
    for (int64_t i = 0; i < width; i++) similarity += embeddings[i] * embeddings[row * width + i];
    printf("%.4f  %s\n", similarity, argv[2 + row]);
  }
  minilm_close(model);
  return 0;
}
