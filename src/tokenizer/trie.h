/* A trie over bytes, built once: it finds the tokens that start at a position of a text. */
#ifndef NPP_TOKENIZER_TRIE_H
#define NPP_TOKENIZER_TRIE_H

#include "tokenizer/text.h"

/* Node 0 is the dead end: it has no children and no value. */
enum { NPP_TRIE_ROOT = 1 };

typedef struct {
    uint32_t first_child, child_count; /* a node's children are neighbours */
    int32_t value;                     /* of the key that ends here, or -1 */
} NppTrieNode;

/* Starts zeroed, and has no nodes until it is built. */
typedef struct {
    NppGrowable nodes;
    NppGrowable labels;      /* by node, the byte that leads to it */
    uint32_t from_root[256]; /* the root's children, by byte */
} NppTrie;

typedef struct {
    NppText text;
    int32_t value; /* not negative; among equal texts the highest wins */
} NppTrieKey;

/* Sorts `keys`, an array of NppTrieKey, which is not kept. An empty key is never found. */
bool npp_trie_build(NppTrie *trie, NppGrowable *keys, NppError *error);
void npp_trie_free(NppTrie *trie);

static inline uint32_t npp_trie_child(const NppTrie *trie, uint32_t node, char byte) {
    if (node == NPP_TRIE_ROOT) {
        return trie->from_root[(unsigned char)byte];
    }
    const NppTrieNode *parent = (const NppTrieNode *)trie->nodes.data + node;
    const char *labels = trie->labels.data;
    const char *found = memchr(labels + parent->first_child, byte, parent->child_count);
    return found ? (uint32_t)(found - labels) : 0;
}

static inline int32_t npp_trie_value(const NppTrie *trie, uint32_t node) {
    return ((const NppTrieNode *)trie->nodes.data)[node].value;
}

/* Follows the text from `node` and `*position`. Returns the value of the longest key on the way and
 * moves `*position` to its end, or returns -1. */
static inline int32_t npp_trie_longest(const NppTrie *trie, uint32_t node, NppText text,
                                       size_t *position) {
    int32_t value = -1;
    for (size_t i = *position; i < text.size; i++) {
        node = npp_trie_child(trie, node, text.bytes[i]);
        if (!node) {
            break;
        }
        if (npp_trie_value(trie, node) >= 0) {
            value = npp_trie_value(trie, node);
            *position = i + 1;
        }
    }
    return value;
}

#endif
