package main

import (
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
)

const storeVersion = 1

// stored is the layout of every private file in a home.
type stored struct {
	Version int
	Content any
}

func load(path string, content any) error {
	file := stored{Content: content}
	if err := readJSON(path, &file); err != nil {
		return err
	}
	if file.Version != storeVersion {
		return fmt.Errorf("%s has version %d, not %d", path, file.Version, storeVersion)
	}
	return nil
}

// create stores a file that must never be written twice.
func create(path string, content any) error {
	return writeJSON(path, stored{storeVersion, content}, os.Link)
}

func save(path string, content any) error {
	return replace(path, stored{storeVersion, content})
}

func replace(path string, value any) error {
	return writeJSON(path, value, os.Rename)
}

func readJSON(path string, value any) error {
	content, err := os.ReadFile(path)
	if err != nil {
		return err
	}
	return json.Unmarshal(content, value)
}

// writeJSON returns once the whole file is on disk under its name. A crash leaves no part of it there.
func writeJSON(path string, value any, place func(from, to string) error) error {
	folder, err := os.Open(filepath.Dir(path))
	if err != nil {
		return err
	}
	defer folder.Close()
	file, err := os.CreateTemp(folder.Name(), ".partial")
	if err != nil {
		return err
	}
	defer os.Remove(file.Name())
	defer file.Close()
	if err := json.NewEncoder(file).Encode(value); err != nil {
		return err
	}
	if err := file.Sync(); err != nil {
		return err
	}
	if err := place(file.Name(), path); err != nil {
		return err
	}
	return folder.Sync()
}
