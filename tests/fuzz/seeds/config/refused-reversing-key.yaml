"a\u202eb": 1
