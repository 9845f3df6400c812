package main

import (
	"bytes"
	"crypto/ecdsa"
	"crypto/ed25519"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/sha256"
	"crypto/tls"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/base64"
	"encoding/hex"
	"errors"
	"fmt"
	"math/big"
	"reflect"
	"regexp"
	"strconv"
	"time"

	"golang.org/x/text/unicode/norm"
	"google.golang.org/protobuf/proto"

	pb "peermarket.example/seller/gen/peer/v1"
)

const cardPrefix = "peer.v1.Card:"

var (
	namePattern    = regexp.MustCompile(`^[\p{L}\p{N}_][\p{L}\p{N}\p{Mn}\p{Mc}_ .-]{0,63}$`)
	markPattern    = regexp.MustCompile(`[\p{Mn}\p{Mc}]`)
	unseenPattern  = regexp.MustCompile(`[\x{34F}\x{17B4}\x{17B5}\x{180B}-\x{180F}\x{FE00}-\x{FE0F}\x{E0100}-\x{E01EF}]`)
	addressPattern = regexp.MustCompile(`^(?:[\w.-]{1,253}|\[[[:xdigit:]:.]{2,45}\]):(\d{1,5})$`)
)

type cardFile map[string]string

// card is a verified card.
type card struct {
	*pb.Card
	id   string
	file cardFile
}

type identity struct {
	Key         ed25519.PrivateKey
	TLSKey      []byte
	Certificate []byte
	Card        cardFile
}

func digest(content []byte) []byte {
	sum := sha256.Sum256(content)
	return sum[:]
}

func peerID(key []byte) string {
	return hex.EncodeToString(digest(key)[:16])
}

func isName(name string) bool {
	hasOneSpelling := norm.NFC.IsNormalString(name) && !unseenPattern.MatchString(name)
	return namePattern.MatchString(name) && (hasOneSpelling || !markPattern.MatchString(name))
}

func isAddress(address string) bool {
	match := addressPattern.FindStringSubmatch(address)
	if match == nil {
		return false
	}
	_, err := strconv.ParseUint(match[1], 10, 16)
	return err == nil
}

func newIdentity(name, address string) (*identity, error) {
	public, key, err := ed25519.GenerateKey(rand.Reader)
	if err != nil {
		return nil, err
	}
	tlsKey, err := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	if err != nil {
		return nil, err
	}
	self, id, now := &identity{Key: key}, peerID(public), time.Now()
	template := &x509.Certificate{
		SerialNumber: big.NewInt(now.UnixMicro()),
		Subject:      pkix.Name{CommonName: id},
		DNSNames:     []string{id + ".peer"},
		NotBefore:    now.AddDate(0, 0, -1),
		NotAfter:     now.AddDate(10, 0, 0),
		KeyUsage:     x509.KeyUsageDigitalSignature,
	}
	if self.Certificate, err = x509.CreateCertificate(rand.Reader, template, template, &tlsKey.PublicKey, tlsKey); err != nil {
		return nil, err
	}
	if self.TLSKey, err = x509.MarshalPKCS8PrivateKey(tlsKey); err != nil {
		return nil, err
	}
	own := &pb.Card{Version: 1, Name: name, Address: address, Key: public, Certificate: self.Certificate, IssuedAt: now.UnixMicro()}
	content := marshal(own)
	self.Card = fileOf(own, &pb.SignedCard{Card: content, Signature: ed25519.Sign(key, prefixed(cardPrefix, content))})
	return self, nil
}

func (self *identity) id() string {
	return self.Card["id"]
}

func (self *identity) tlsCertificate() (tls.Certificate, error) {
	key, err := x509.ParsePKCS8PrivateKey(self.TLSKey)
	return tls.Certificate{Certificate: [][]byte{self.Certificate}, PrivateKey: key}, err
}

func fileOf(content *pb.Card, signed *pb.SignedCard) cardFile {
	return cardFile{
		"format":  "peermarket card 1",
		"name":    content.Name,
		"id":      peerID(content.Key),
		"address": content.Address,
		"signed":  base64.StdEncoding.EncodeToString(marshal(signed)),
	}
}

func readCard(path string) (*card, error) {
	var file cardFile
	if err := readJSON(path, &file); err != nil {
		return nil, fmt.Errorf("cannot read the card %s: %w", path, err)
	}
	return verifyCard(file)
}

func verifyCard(file cardFile) (*card, error) {
	signed, content := &pb.SignedCard{}, &pb.Card{}
	raw, err := base64.StdEncoding.DecodeString(file["signed"])
	switch {
	case err != nil || proto.Unmarshal(raw, signed) != nil || proto.Unmarshal(signed.Card, content) != nil:
		return nil, errors.New("it is not a card")
	case len(content.Key) != ed25519.PublicKeySize || !ed25519.Verify(content.Key, prefixed(cardPrefix, signed.Card), signed.Signature):
		return nil, errors.New("the card's signature does not match")
	case content.Version != 1 || !isName(content.Name) || content.Address != "" && !isAddress(content.Address):
		return nil, errors.New("the card's version, name or address is not valid")
	case !isOwnCertificate(content.Certificate, peerID(content.Key)):
		return nil, errors.New("the card's certificate must be self-signed P-256, name its id alone, and only sign")
	case !reflect.DeepEqual(file, fileOf(content, signed)):
		return nil, errors.New("the card was edited after signing")
	}
	return &card{content, file["id"], file}, nil
}

func isOwnCertificate(der []byte, id string) bool {
	c, err := x509.ParseCertificate(der)
	if err != nil {
		return false
	}
	critical := false
	for _, extension := range c.Extensions {
		critical = critical || extension.Critical && extension.Id.String() == "2.5.29.15" // keyUsage
	}
	key, isECDSA := c.PublicKey.(*ecdsa.PublicKey)
	return isECDSA && key.Curve == elliptic.P256() &&
		bytes.Equal(c.RawIssuer, c.RawSubject) &&
		c.CheckSignature(c.SignatureAlgorithm, c.RawTBSCertificate, c.Signature) == nil &&
		len(c.Subject.Names) == 1 && c.Subject.CommonName == id &&
		reflect.DeepEqual(c.DNSNames, []string{id + ".peer"}) &&
		len(c.IPAddresses)+len(c.EmailAddresses)+len(c.URIs) == 0 &&
		critical && c.KeyUsage == x509.KeyUsageDigitalSignature
}
